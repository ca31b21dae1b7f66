"""The forms that a prompt takes."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypedDict


class TextPrompt(TypedDict):
    prompt: str


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]


Prompt = str | TextPrompt | TokensPrompt
Conversation = Sequence[Mapping[str, Any]]


class EncodedPrompt(NamedTuple):
    text: str | None
    token_ids: list[int]
