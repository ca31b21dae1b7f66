"""Chooses a model's parsers, and runs them over a reply."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from jax_engine.serving.chat.call_formats import HARMONY, TOOL_CALL_PARSERS, CallFormat
from jax_engine.serving.chat.calls import read_answer
from jax_engine.serving.chat.harmony import read_harmony
from jax_engine.serving.chat.parts import Part, PartWriter
from jax_engine.serving.chat.reasoning import (
    HARMONY_TAGS,
    REASONING_PARSERS,
    ReasoningTags,
    Thinking,
    read_reasoning,
)
from jax_engine.serving.chat.scanner import Reading, Scanner

AUTO = "auto"


@dataclass(frozen=True, kw_only=True)
class Parsers:
    """The parsers that a server uses, by name."""

    tool_calls: str | None
    reasoning: str | None
    models_reasoning: str | None  # The one that suits the model, even if it is not in use.
    call_format: CallFormat | None  # The one of `tool_calls` that the model writes.

    @classmethod
    def choose(cls, template: str, tool_calls: str | None, reasoning: str | None) -> Self:
        def signed(formats: Iterable[CallFormat]) -> CallFormat | None:
            return next((each for each in formats if each.sign and each.sign in template), None)

        if tool_calls in (None, AUTO):
            tool_calls = next((k for k, own in TOOL_CALL_PARSERS.items() if signed(own)), None)
        formats = TOOL_CALL_PARSERS.get(tool_calls or "", ())
        own = next((k for k, tags in REASONING_PARSERS.items() if tags.sign in template), None)
        if HARMONY in formats:  # Its answer cannot be read without its reasoning.
            reasoning = "openai_gptoss"
        return cls(
            tool_calls=tool_calls,
            reasoning=own if reasoning == AUTO else reasoning,
            models_reasoning=own if reasoning in (None, AUTO) else reasoning,
            call_format=signed(formats) or next(iter(formats), None),
        )

    def __str__(self) -> str:
        hint = f" ({self.models_reasoning} suits this model)" * bool(self.models_reasoning)
        reasoning = self.reasoning or f"none{hint}"
        return f"tool call parser: {self.tool_calls or 'none'}, reasoning parser: {reasoning}"

    @property
    def tags(self) -> ReasoningTags | None:
        return REASONING_PARSERS.get(self.reasoning or "")


class ReplyParser:
    """Splits one sample's text into parts, as it arrives."""

    def __init__(
        self,
        tags: ReasoningTags | None = None,
        thinking: Thinking = Thinking.OPTIONAL,
        formats: Sequence[CallFormat] = (),
        tools: Mapping[str, dict[str, Any]] | None = None,  # Their schemas, by name.
        *,
        parallel: bool = True,
    ) -> None:
        self._scanner = Scanner()
        self._out = PartWriter((tools or {}) if formats else None, parallel=parallel)
        self._reading = self._read(tags, thinking, formats) if tags or formats else None

    @property
    def has_calls(self) -> bool:
        return self._out.num_calls > 0

    def push(self, text: str, *, final: bool) -> list[Part]:
        if self._reading is None:
            return [Part("content", text)] if text else []
        self._scanner.feed(text, final=final)
        next(self._reading, None)
        return self._out.take(final=final)

    def _read(
        self, tags: ReasoningTags | None, thinking: Thinking, formats: Sequence[CallFormat]
    ) -> Reading[None]:
        if tags is HARMONY_TAGS:
            return (yield from read_harmony(self._scanner, self._out))
        if tags is not None:
            yield from read_reasoning(self._scanner, self._out, tags, thinking)
        yield from read_answer(self._scanner, self._out, formats)
