"""Reads gpt-oss's harmony: messages whose headers say if they are reasoning, an answer or a call.

The model often writes a header wrongly, so only its channel and its recipient count.
"""

import re

from jax_engine.serving.chat.arguments import JsonArguments
from jax_engine.serving.chat.calls import read_arguments
from jax_engine.serving.chat.parts import PartWriter
from jax_engine.serving.chat.scanner import Reading, Scanner

CALL = "<|call|>"
_STARTS = ("<|start|>", "<|channel|>")
_ENDS = ("<|end|>", "<|return|>", CALL)
_MESSAGE = "<|message|>"
_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([^\s<]+)")
_ANALYSIS = re.compile(r"<\|channel\|>\s*analysis")
# What a reply that was cut short may have of a header.
_TAG = re.compile(r"<\|\w+\|>\w{0,12}")
_WORD = re.compile(r"to(=\S*)?|json")


def read_harmony(scanner: Scanner, out: PartWriter) -> Reading[None]:
    while True:
        write = out.content
        if (yield from scanner.sees(*_STARTS, "to=")):
            header = yield from scanner.text_until(_MESSAGE, *_ENDS)
            if not (yield from scanner.take(_MESSAGE)):
                out.content("" if _is_bare(header) else header)
            elif _ANALYSIS.search(header):
                write = out.reasoning
            recipient = _RECIPIENT.search(header)
            if recipient and recipient[1] != "assistant" and out.tools is not None:
                yield from read_arguments(scanner, out, recipient[1], JsonArguments())
        end = yield from scanner.until(*_STARTS, *_ENDS, write=write)
        if not end:
            return
        if end in _ENDS:
            yield from scanner.take(end)


def _is_bare(header: str) -> bool:
    return all(map(_WORD.fullmatch, _TAG.sub(" ", header).split()))
