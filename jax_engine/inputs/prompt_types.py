"""The forms that a prompt takes."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NotRequired, TypedDict

if TYPE_CHECKING:
    from jax_engine.scheduler.images import ImageSpan


class TextPrompt(TypedDict):
    """A prompt as text."""

    prompt: str
    cache_salt: NotRequired[str | None]
    multi_modal_data: NotRequired[Mapping[str, Any]]


class TokensPrompt(TypedDict):
    """A prompt as token ids."""

    prompt_token_ids: list[int]
    cache_salt: NotRequired[str | None]
    multi_modal_data: NotRequired[Mapping[str, Any]]


Prompt = str | TextPrompt | TokensPrompt
Conversation = Sequence[Mapping[str, Any]]


class ChatPrompt(str):
    """A rendered conversation."""

    opens_reply = False  # Whether the output is a new message.
    escaped: str | None = None  # The same, if some special tokens in it are to stay text.
    images: Sequence[Any] = ()  # As they were given.


class EncodedPrompt(NamedTuple):
    """A checked and tokenized prompt."""

    text: str | None
    token_ids: list[int]
    cache_salt: str | None = None
    opens_reply: bool = False
    images: "tuple[ImageSpan, ...]" = ()
