"""Checks prompts, and turns them into token ids."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from jax_engine.errors import InvalidInputError, PromptTooLongError
from jax_engine.inputs import chat, clipping
from jax_engine.inputs.images import ImageReader, images_in
from jax_engine.inputs.prompt_types import ChatPrompt, EncodedPrompt
from jax_engine.inputs.special_tokens import Escaper
from jax_engine.scheduler.images import ImageSpan
from jax_engine.utils import checks

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

T = TypeVar("T")

# Text with fewer characters than this for each token of the limit is simply tokenized.
_CHARACTERS_PER_TOKEN = 16
_LONGEST_SALT = 1024


@dataclass(frozen=True)
class PromptEncoder:
    """Renders, tokenizes and checks the prompts of generation."""

    tokenizer: Any  # A LazyTokenizer, or None.
    vocab_size: int
    max_model_len: int
    images: ImageReader | str = "it has no vision tower"  # Or why it takes none.

    def encode(
        self, prompt: object, *, add_special_tokens: bool = True, keep_last: int | None = None
    ) -> EncodedPrompt:
        """`keep_last` is the request's `truncate_prompt_tokens`."""
        if checks.optional(checks.token_limit)("truncate_prompt_tokens", keep_last) == -1:
            keep_last = self.max_model_len - 1
        text, ids, salt = parse_prompt(prompt, "multi_modal_data")
        opens_reply = isinstance(text, ChatPrompt) and text.opens_reply
        data = prompt.get("multi_modal_data") if isinstance(prompt, Mapping) else None
        if given := [*getattr(text, "images", ()), *images_in(data)]:
            if ids is None:
                self._check_characters(text, whole=True)
            own = text if ids is None else checks.token_ids("prompt_token_ids", ids)
            ids, spans = self._with_images(own, given, add_special_tokens)
            if keep_last is not None and len(ids) > keep_last:
                raise InvalidInputError(
                    "truncate_prompt_tokens cannot cut a prompt that has images"
                )
            self._check_length(len(ids))
            return EncodedPrompt(
                text and str(checks.text("prompt", text)), ids, salt, opens_reply, spans
            )
        if ids is None:
            ids = self._tokenize_what_is_kept(text, add_special_tokens, keep_last)
        elif isinstance(ids, list):  # Before the slower check of each id.
            ids = ids if keep_last is None else ids[-keep_last - 1 :]
            self._check_length(min(len(ids), keep_last or len(ids)))
        text = None if text is None else str(checks.text("prompt", text))
        ids = checks.token_ids("prompt_token_ids", ids)
        if keep_last is not None and len(ids) > keep_last:
            text, ids = None, ids[len(ids) - keep_last :]
        self._check_length(len(ids))
        checks.in_vocabulary("the prompt", ids, self.vocab_size)
        return EncodedPrompt(text, ids, salt, opens_reply)

    def render_chat(
        self, conversation: object, options: dict[str, Any], *, split_special_tokens: bool = False
    ) -> ChatPrompt:
        """The template writes the beginning-of-text token itself."""
        tokenizer = self.require_tokenizer("chat")
        escaper = (
            self._escaper if checks.flag("split_special_tokens", split_special_tokens) else None
        )

        def has_room(text: str) -> bool:
            most = self.max_model_len - self.max_model_len // 8
            return not clipping.is_long(text, most) and len(self.tokenize(text, False)) <= most

        return chat.render_chat(tokenizer, conversation, options, has_room, escaper)

    def require_tokenizer(self, purpose: str) -> "PreTrainedTokenizerBase":
        return self.lazy_tokenizer(purpose).whole()

    def lazy_tokenizer(self, purpose: str) -> Any:
        if self.tokenizer is None:
            raise InvalidInputError(f"{purpose} needs a tokenizer, and skip_tokenizer_init is set")
        return self.tokenizer

    def tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        if isinstance(text, ChatPrompt) and text.images:
            return self._with_images(text, [*text.images], add_special_tokens)[0]
        spelling, tokenize = self._spelled(checks.text("the prompt", text))
        return tokenize(spelling, add_special_tokens)

    def _with_images(
        self, prompt: str | list[int], given: list[Any], adds: bool
    ) -> tuple[list[int], tuple[ImageSpan, ...]]:
        if isinstance(reader := self.images, str):
            raise InvalidInputError(f"this engine takes no images: {reader}")
        tokenizer = self.require_tokenizer("an image")
        spelling, tokenize = self._spelled(prompt if isinstance(prompt, str) else "")
        own = spelling if isinstance(prompt, str) else prompt
        ids, spans = reader.expand(
            own, given, tokenizer, lambda x: tokenize(x, adds), self.max_model_len
        )
        # Gemma 3's token for images may lie outside its vocabulary.
        checks.in_vocabulary("the prompt", set(ids) - {reader.format.token_id}, self.vocab_size)
        return ids, spans

    def _spelled(self, text: str) -> tuple[str, Callable[[str, bool], list[int]]]:
        """The text to tokenize, and the function that does it."""
        tokenizer = self.lazy_tokenizer("a text prompt")
        if isinstance(text, ChatPrompt) and text.escaped is not None:
            return text.escaped, self._escaper.tokenize
        return text, lambda own, adds: tokenizer.encode(own, add_special_tokens=adds, verbose=False)

    def _tokenize_what_is_kept(self, text: Any, adds: bool, keep_last: int | None) -> list[int]:
        self._check_characters(text, whole=keep_last is None)
        whole, tokenize = self._spelled(text)
        most = min(keep_last or self.max_model_len, self.max_model_len)
        part = clipping.clip(whole, most, lambda own: len(tokenize(own, False)), keep_end=True)
        if len(part) < len(whole) and most == self.max_model_len:
            raise self._too_many_characters(text)
        return tokenize(part, adds)

    def _check_characters(self, value: object, *, whole: bool) -> None:
        text = checks.text("the prompt", value)
        if not text:
            raise InvalidInputError("the prompt is empty")
        per_token = len(text) / self.max_model_len
        if whole and per_token > _CHARACTERS_PER_TOKEN and per_token > self._longest_token:
            raise self._too_many_characters(text)

    def _too_many_characters(self, text: str) -> PromptTooLongError:
        return PromptTooLongError(
            f"the prompt has {len(text)} characters, more than max_model_len "
            f"({self.max_model_len} tokens) can hold"
        )

    def _check_length(self, length: int) -> None:
        if length == 0:
            raise InvalidInputError("the prompt is empty")
        if length >= self.max_model_len:
            raise PromptTooLongError(
                f"the prompt has {length} tokens, but max_model_len is {self.max_model_len} "
                "and must leave room for one more"
            )

    @functools.cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.lazy_tokenizer("a text prompt").get_vocab()))

    @functools.cached_property
    def _escaper(self) -> Escaper:
        return Escaper(self.require_tokenizer("chat"))


def parse_prompt(prompt: object, *other_keys: str) -> tuple[Any, Any, str | None]:
    """Its text and its token ids, unchecked, and its cache_salt. Any may be None."""
    if isinstance(prompt, str):
        return prompt, None, None
    if not isinstance(prompt, Mapping) or not prompt:
        checks.refuse("the prompt", "a string or {'prompt_token_ids': [...]}", prompt)
    if unknown := set(prompt) - {"prompt", "prompt_token_ids", "cache_salt", *other_keys}:
        raise InvalidInputError(f"the prompt's key {unknown.pop()!r} is not supported")
    if prompt.get("prompt_token_ids", ()) is None:
        checks.refuse("prompt_token_ids", "a list", None)
    salt = checks.optional(checks.nonempty_text)("cache_salt", prompt.get("cache_salt"))
    if salt is not None and len(salt) > _LONGEST_SALT:
        checks.refuse("cache_salt", f"at most {_LONGEST_SALT} characters", salt)
    return prompt.get("prompt"), prompt.get("prompt_token_ids"), salt


def with_salt(prompt: object, cache_salt: str | None) -> object:
    """A prompt's own salt takes precedence."""
    if cache_salt is None or not isinstance(prompt, str | Mapping):
        return prompt
    fields = {"prompt": prompt} if isinstance(prompt, str) else prompt
    return {**fields, "cache_salt": fields.get("cache_salt") or cache_salt}


def one_for_each(items: list[Any], params: Any, name: str) -> Sequence[Any]:
    each = params if isinstance(params, list | tuple) else [params] * len(items)
    if len(each) != len(items):
        raise InvalidInputError(f"there are {len(items)} prompts but {len(each)} {name}")
    return each


def once_per_object(check: Callable[[object], T]) -> Callable[[object], T]:
    """Caches by identity, as thousands of prompts may share parameters. Keep each one alive."""
    results: dict[int, T] = {}

    def remembering(given: object) -> T:
        if id(given) not in results:
            results[id(given)] = check(given)
        return results[id(given)]

    return remembering


def check_each(check: Callable[[Any, Any], T], items: list[Any], params: Sequence[Any]) -> list[T]:
    checked = []
    for index, pair in enumerate(zip(items, params, strict=True)):
        with naming_prompt(index):
            checked.append(check(*pair))
    return checked


@contextlib.contextmanager
def naming_prompt(index: int) -> Iterator[None]:
    try:
        yield
    except InvalidInputError as error:
        raise type(error)(f"prompt {index}: {error}") from error.__cause__
