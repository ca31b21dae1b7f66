"""Checks prompts and conversations, and turns them into token ids."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from jax_engine import checks
from jax_engine.errors import InvalidInputError, PromptTooLongError, first_line
from jax_engine.text.prompt_types import EncodedPrompt

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

T = TypeVar("T")

# Text with fewer characters than this for each token of the limit is simply tokenized.
_CHARACTERS_PER_TOKEN = 16


@dataclass(frozen=True)
class PromptEncoder:
    tokenizer: "PreTrainedTokenizerBase | None"
    vocab_size: int
    max_model_len: int

    def encode(
        self, prompt: object, *, add_special_tokens: bool = True, keep_last: int | None = None
    ) -> EncodedPrompt:
        """`keep_last` is the request's `truncate_prompt_tokens`."""
        if checks.optional(checks.token_limit)("truncate_prompt_tokens", keep_last) == -1:
            keep_last = self.max_model_len - 1
        text, ids = parse_prompt(prompt)
        if ids is None:
            self._check_characters(text, whole=keep_last is None)
            ids = self.tokenize(text, add_special_tokens)
        else:
            if isinstance(ids, list) and keep_last is None:  # Before the slower look at each entry.
                self._check_length(len(ids))
            text = checks.optional(checks.text)("prompt", text)
            ids = checks.token_ids("prompt_token_ids", ids)
        if keep_last is not None and len(ids) > keep_last:
            text, ids = None, ids[len(ids) - keep_last :]
        self._check_length(len(ids))
        checks.in_vocabulary("the prompt", ids, self.vocab_size)
        return EncodedPrompt(text, ids)

    def encode_chat(self, conversation: object, /, **options: Any) -> EncodedPrompt:
        # The template writes the beginning-of-text token itself.
        return self.encode(self.render_chat(conversation, **options), add_special_tokens=False)

    def render_chat(self, conversation: object, /, **options: Any) -> str:
        tokenizer = self.require_tokenizer("chat")
        messages = checks.list_of(_message)("messages", conversation)
        if not messages:
            raise InvalidInputError("the conversation is empty")
        if not (options.get("chat_template") or tokenizer.chat_template):
            raise InvalidInputError("the model has no chat template: pass one, or use generate")
        try:
            text = tokenizer.apply_chat_template(messages, tokenize=False, **options)
        except Exception as error:  # A template is a program, and can raise anything.
            raise InvalidInputError(f"the chat template failed: {first_line(error)}") from error
        return checks.text("the prompt", text)

    def require_tokenizer(self, purpose: str) -> "PreTrainedTokenizerBase":
        if self.tokenizer is None:
            raise InvalidInputError(f"{purpose} needs a tokenizer, and skip_tokenizer_init is set")
        return self.tokenizer

    def tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        return self.require_tokenizer("a text prompt").encode(
            checks.text("the prompt", text), add_special_tokens=add_special_tokens, verbose=False
        )

    def _check_characters(self, value: object, *, whole: bool) -> None:
        text = checks.text("the prompt", value)
        if not text:
            raise InvalidInputError("the prompt is empty")
        per_token = len(text) / self.max_model_len
        if whole and per_token > _CHARACTERS_PER_TOKEN and per_token > self._longest_token:
            raise PromptTooLongError(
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
        return max(map(len, self.require_tokenizer("a text prompt").get_vocab()))


def template_options(
    chat_template: str | None,
    add_generation_prompt: bool | None,
    continue_final_message: bool,
    tools: list[dict[str, Any]] | None,
    variables: Mapping[str, Any] | None,
) -> dict[str, Any]:
    if add_generation_prompt is None:
        add_generation_prompt = not continue_final_message
    return {
        "chat_template": chat_template,
        "add_generation_prompt": add_generation_prompt,
        "continue_final_message": continue_final_message,
        "tools": tools,
        **checks.mapping("chat_template_kwargs", variables or {}),
    }


def parse_prompt(prompt: object) -> tuple[Any, Any]:
    """Its text and its token ids, unchecked. Either may be None."""
    if isinstance(prompt, str):
        return prompt, None
    if not isinstance(prompt, Mapping) or not prompt:
        checks.refuse("the prompt", "a string or {'prompt_token_ids': [...]}", prompt)
    if unknown := set(prompt) - {"prompt", "prompt_token_ids"}:
        raise InvalidInputError(f"the prompt's key {unknown.pop()!r} is not supported")
    if prompt.get("prompt_token_ids", ()) is None:
        checks.refuse("prompt_token_ids", "a list", None)
    return prompt.get("prompt"), prompt.get("prompt_token_ids")


def one_for_each(items: list[Any], params: Any, name: str) -> Sequence[Any]:
    each = params if isinstance(params, list | tuple) else [params] * len(items)
    if len(each) != len(items):
        raise InvalidInputError(f"there are {len(items)} prompts but {len(each)} {name}")
    return each


def once_per_object(check: Callable[[object], T]) -> Callable[[object], T]:
    """One object of parameters often serves thousands of prompts. The caller keeps each alive."""
    results: dict[int, T] = {}

    def remembering(given: object) -> T:
        if id(given) not in results:
            results[id(given)] = check(given)
        return results[id(given)]

    return remembering


def check_each(check: Callable[[Any, Any], T], items: list[Any], params: Sequence[Any]) -> list[T]:
    """An error names the prompt's index."""
    checked = []
    for index, pair in enumerate(zip(items, params, strict=True)):
        try:
            checked.append(check(*pair))
        except InvalidInputError as error:
            raise type(error)(f"prompt {index}: {error}") from error.__cause__
    return checked


def _message(name: str, value: object) -> dict[str, Any]:
    message = checks.mapping(name, value)
    checks.nonempty_text(f"{name}['role']", message.get("role"))
    content = message.get("content")
    if content is None and message.get("tool_calls"):
        content = ""
    elif isinstance(content, list):
        content = "\n".join(checks.list_of(_text_part)(f"{name}['content']", content))
    return {**message, "content": checks.text(f"{name}['content']", content)}


def _text_part(name: str, value: object) -> str:
    part = checks.mapping(name, value)
    checks.one_of("text")(f"{name}['type']", part.get("type"))
    return checks.text(f"{name}['text']", part.get("text"))
