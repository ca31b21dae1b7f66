"""Separates a model's reasoning from its answer."""

import enum
from dataclasses import dataclass


class Thinking(enum.Enum):
    """Whether, after the prompt, the model may start reasoning, is reasoning, or has finished."""

    OPTIONAL = enum.auto()
    OPEN = enum.auto()
    OVER = enum.auto()


@dataclass(frozen=True)
class ReasoningTags:
    """The tags around a model's reasoning."""

    start: str
    end: str

    def after(self, prompt: str, own_words: str = "") -> Thinking:
        """Only the prompt's end counts, or the assistant's `own_words` that it is to continue."""
        tail = prompt.rstrip()
        if tail.endswith(self.start) or own_words.rfind(self.start) > own_words.rfind(self.end):
            return Thinking.OPEN
        return Thinking.OVER if own_words or tail.endswith(self.end) else Thinking.OPTIONAL

    def grammar_fields(self, thinking: Thinking) -> dict[str, str]:
        """The fields of StructuredOutputsParams that start the grammar after the reasoning."""
        return {
            Thinking.OPTIONAL: {"thinking_start": self.start, "thinking_end": self.end},
            Thinking.OPEN: {"thinking_end": self.end},
            Thinking.OVER: {},
        }[thinking]


REASONING_PARSERS = dict.fromkeys(("deepseek_r1", "qwen3"), ReasoningTags("<think>", "</think>"))


class ReasoningParser:
    """A streaming reasoning parser. Its result does not depend on how the text is chunked."""

    def __init__(self, markers: ReasoningTags, thinking: Thinking) -> None:
        self._markers, self._thinking = markers, thinking
        self._is_at_start = thinking is not Thinking.OVER
        self._is_after_thought = False
        self._held = ""

    def push(self, piece: str, *, final: bool) -> tuple[str, str]:
        """Returns what is now known to be reasoning, and what to be answer."""
        text, self._held = self._held + piece, ""
        start, end = self._markers.start, self._markers.end
        if self._is_at_start:
            bare = text.lstrip()
            if bare.startswith(start):
                text, self._thinking = bare.removeprefix(start), Thinking.OPEN
            elif start.startswith(bare) and not final:
                self._held = text
                return "", ""
            self._is_at_start = False

        thought = ""
        if self._thinking is Thinking.OPEN:
            thought, found, text = text.partition(end)
            if not found:
                safe = len(thought) if final else _partial_marker(thought, end)
                self._held = thought[safe:]
                return thought[:safe], ""
            self._thinking, self._is_after_thought = Thinking.OVER, True
        if self._is_after_thought:  # Line breaks set the answer off, and are no part of it.
            text = text.lstrip("\n")
            self._is_after_thought = not text
        return thought, text


def _partial_marker(text: str, marker: str) -> int:
    """Where the end of `text` starts to spell `marker`, or the length of `text`."""
    starts = range(max(0, len(text) - len(marker) + 1), len(text))
    return next((start for start in starts if marker.startswith(text[start:])), len(text))
