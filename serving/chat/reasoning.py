"""Parts a model's thinking from its answer."""

import enum
from dataclasses import dataclass

from jax_engine.serving.chat.markers import partial_marker


class Thinking(enum.Enum):
    """Where a prompt leaves the model."""

    OPTIONAL = enum.auto()
    OPEN = enum.auto()
    OVER = enum.auto()


@dataclass(frozen=True)
class ThoughtMarkers:
    start: str
    end: str

    def after(self, prompt: str, own_words: str = "") -> Thinking:
        """Only the prompt's end counts, or the assistant's `own_words` that it is to continue."""
        tail = prompt.rstrip()
        if tail.endswith(self.start) or own_words.rfind(self.start) > own_words.rfind(self.end):
            return Thinking.OPEN
        return Thinking.OVER if own_words or tail.endswith(self.end) else Thinking.OPTIONAL

    def grammar_fields(self, thinking: Thinking) -> dict[str, str]:
        """Those of StructuredOutputsParams that put the grammar after the thought."""
        return {
            Thinking.OPTIONAL: {"thinking_start": self.start, "thinking_end": self.end},
            Thinking.OPEN: {"thinking_end": self.end},
            Thinking.OVER: {},
        }[thinking]


REASONING_PARSERS = dict.fromkeys(("deepseek_r1", "qwen3"), ThoughtMarkers("<think>", "</think>"))


class ThoughtReader:
    """The result does not depend on how the text is cut into pieces."""

    def __init__(self, markers: ThoughtMarkers, thinking: Thinking) -> None:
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
                safe = len(thought) if final else partial_marker(thought, end)
                self._held = thought[safe:]
                return thought[:safe], ""
            self._thinking, self._is_after_thought = Thinking.OVER, True
        if self._is_after_thought:  # Line breaks set the answer off, and are no part of it.
            text = text.lstrip("\n")
            self._is_after_thought = not text
        return thought, text
