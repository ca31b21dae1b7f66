"""`thinking_token_budget`: counts a sample's reasoning, and ends it by force."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

_PROMPT_TAIL = 32  # Tokens.


@dataclass(frozen=True, kw_only=True)
class ThinkingBudget:
    """One sample's state. It goes by bytes, because a tag may be tokenized in many ways."""

    start: bytes
    end: bytes
    end_ids: tuple[int, ...]
    bytes_of: Callable[[int], bytes]
    left: int  # Tokens.
    is_open: bool = False
    num_forced: int = 0
    tail: bytes = b""  # The latest output, which may be the start of a tag.

    @property
    def forced(self) -> int | None:
        """The token that must come next."""
        return self.end_ids[self.num_forced] if self.is_open and self.left <= 0 else None

    def after_prompt(self, prompt: Sequence[int]) -> Self:
        """Only the prompt's end can open the reasoning. A user's text may mention the tag."""
        text = b"".join(map(self.bytes_of, prompt[-_PROMPT_TAIL:]))
        return replace(self, is_open=text.rstrip().endswith(self.start.rstrip()))

    def after(self, token: int) -> Self:
        text, tag = self.tail + self.bytes_of(token), self.end if self.is_open else self.start
        num_forced = self.num_forced + 1 if token == self.forced else 0
        if tag in text or num_forced == len(self.end_ids):
            return replace(self, is_open=not self.is_open, num_forced=0, tail=b"")
        left = self.left - self.is_open
        return replace(self, left=left, num_forced=num_forced, tail=text[-len(tag) :])
