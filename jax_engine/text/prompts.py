"""Checks prompts and conversations, and turns them into token ids."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from jax_engine import checks
from jax_engine.errors import InvalidInputError, first_line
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

    def encode(self, prompt: object) -> EncodedPrompt:
        text, ids = parse_prompt(prompt)
        if ids is None:
            return self._encode_text(text, add_special_tokens=True)
        if isinstance(ids, list):  # Before the slower look at each entry.
            self._check_length(len(ids))
        text = checks.optional(checks.text)("prompt", text)
        return self._checked(text, checks.list_of(checks.integer())("prompt_token_ids", ids))

    def encode_chat(self, conversation: object, **template_options: Any) -> EncodedPrompt:
        tokenizer = self.require_tokenizer("chat")
        messages = checks.list_of(_message)("messages", conversation)
        if not messages:
            raise InvalidInputError("the conversation is empty")
        if not (template_options.get("chat_template") or tokenizer.chat_template):
            raise InvalidInputError("the model has no chat template: pass one, or use generate")
        try:
            text = tokenizer.apply_chat_template(messages, tokenize=False, **template_options)
        except Exception as error:  # A template is a program, and can raise anything.
            raise InvalidInputError(f"the chat template failed: {first_line(error)}") from error
        # The template writes the beginning-of-text token itself.
        return self._encode_text(text, add_special_tokens=False)

    def require_tokenizer(self, purpose: str) -> "PreTrainedTokenizerBase":
        if self.tokenizer is None:
            raise InvalidInputError(f"{purpose} needs a tokenizer, and skip_tokenizer_init is set")
        return self.tokenizer

    def _encode_text(self, value: object, *, add_special_tokens: bool) -> EncodedPrompt:
        tokenizer = self.require_tokenizer("a text prompt")
        text = checks.text("the prompt", value)
        if not text:
            raise InvalidInputError("the prompt is empty")
        per_token = len(text) / self.max_model_len
        if per_token > _CHARACTERS_PER_TOKEN and per_token > self._longest_token:
            raise InvalidInputError(
                f"the prompt has {len(text)} characters, more than max_model_len "
                f"({self.max_model_len} tokens) can hold"
            )
        ids = tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        return self._checked(text, ids)

    def _checked(self, text: str | None, ids: list[int]) -> EncodedPrompt:
        self._check_length(len(ids))
        checks.in_vocabulary("the prompt", ids, self.vocab_size)
        return EncodedPrompt(text, ids)

    def _check_length(self, length: int) -> None:
        if length == 0:
            raise InvalidInputError("the prompt is empty")
        if length >= self.max_model_len:
            raise InvalidInputError(
                f"the prompt has {length} tokens, but max_model_len is {self.max_model_len} "
                "and must leave room for one more"
            )

    @functools.cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.require_tokenizer("a text prompt").get_vocab()))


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


def check_each(check: Callable[[Any, Any], T], items: list[Any], params: Sequence[Any]) -> list[T]:
    """An error names the prompt's index."""
    checked = []
    for index, pair in enumerate(zip(items, params, strict=True)):
        try:
            checked.append(check(*pair))
        except InvalidInputError as error:
            raise InvalidInputError(f"prompt {index}: {error}") from error.__cause__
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
