"""Separates a model's reasoning from its answer."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jax_engine.serving.chat.parts import PartWriter
from jax_engine.serving.chat.scanner import Reading, Scanner


class Thinking(enum.Enum):
    """Whether, after the prompt, the model may start reasoning, is reasoning, or has finished."""

    OPTIONAL = enum.auto()
    OPEN = enum.auto()
    OVER = enum.auto()


@dataclass(frozen=True)
class ReasoningTags:
    """The tags around a model's reasoning."""

    sign: str  # What the templates that use them contain.
    start: str
    end: str
    # In harmony these follow: the start of the next message, and the header of a final answer.
    next_message: str = ""
    answer_header: str = ""

    def after(self, prompt: str, own_words: str = "") -> Thinking:
        """Only the prompt's end counts, or the assistant's `own_words` that it is to continue."""
        tail, start = prompt.rstrip(), self.start.rstrip()
        if tail.endswith(start) or own_words.rfind(start) > own_words.rfind(self.end):
            return Thinking.OPEN
        return Thinking.OVER if own_words or tail.endswith(self.end) else Thinking.OPTIONAL

    def delay(self, structure: Mapping[str, Any], thinking: Thinking) -> dict[str, Any]:
        """Makes the fields of a StructuredOutputsParams start their grammar after the reasoning."""
        end = (
            self.end + self.next_message + self.answer_header * ("structural_tag" not in structure)
        )
        fields = {
            Thinking.OPTIONAL: {"thinking_start": self.start, "thinking_end": end},
            Thinking.OPEN: {"thinking_end": end},
            Thinking.OVER: {},
        }
        return {**fields[thinking], **structure}


HARMONY_TAGS = ReasoningTags(
    "<|channel|>",
    "<|channel|>analysis<|message|>",
    "<|end|>",
    "<|start|>assistant",
    "<|channel|>final<|message|>",
)
THINK = ReasoningTags("</think>", "<think>", "</think>")
# By vLLM's names.
REASONING_PARSERS = {
    "openai_gptoss": HARMONY_TAGS,
    "gemma4": ReasoningTags("<channel|>", "<|channel>thought\n", "<channel|>"),
    "mistral": ReasoningTags("[THINK]", "[THINK]", "[/THINK]"),
    **dict.fromkeys(("qwen3", "deepseek_r1", "deepseek_v3", "glm45", "glm47", "kimi_k2"), THINK),
    # Its template opens the reasoning, and never closes one.
    "olmo3": ReasoningTags("<think>", "<think>", "</think>"),
}


def read_reasoning(
    scanner: Scanner, out: PartWriter, tags: ReasoningTags, thinking: Thinking
) -> Reading[None]:
    if thinking is Thinking.OVER:
        return
    if (yield from scanner.take_word(tags.start)) or thinking is Thinking.OPEN:
        yield from scanner.take((yield from scanner.until(tags.end, write=out.reasoning)))
        while (yield from scanner.take("\n")):  # They set the answer off, and are no part of it.
            pass
