"""The forms that a prompt takes."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NotRequired, TypedDict


class TextPrompt(TypedDict):
    """A prompt as text."""

    prompt: str
    cache_salt: NotRequired[str | None]


class TokensPrompt(TypedDict):
    """A prompt as token ids."""

    prompt_token_ids: list[int]
    cache_salt: NotRequired[str | None]


Prompt = str | TextPrompt | TokensPrompt
Conversation = Sequence[Mapping[str, Any]]


class ChatPrompt(str):
    """A rendered conversation."""

    opens_reply = False  # Whether the output is a new message.
    escaped: str | None = None  # The same, if some special tokens in it are to stay text.


class EncodedPrompt(NamedTuple):
    """A checked and tokenized prompt."""

    text: str | None
    token_ids: list[int]
    cache_salt: str | None = None
    opens_reply: bool = False
