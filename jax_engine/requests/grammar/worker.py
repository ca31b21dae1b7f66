"""Turns structured_outputs into an llguidance matcher.

Run as a module, it tries each grammar on its input within limits on time and memory, and dies on
one that exceeds them. It imports no JAX, so that it starts quickly.
"""

import contextlib
import json
import os
import re
import resource
import signal
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import llguidance
from llguidance import LLMatcher, LLTokenizer

from jax_engine.requests.grammar import structural_tags
from jax_engine.requests.grammar.lark import JSON_WHITESPACE, Lark

CPU_SECONDS = 5
MEMORY_BYTES = 256 * 2**20
_STACK_BYTES = 8 * 2**20
_SOURCE_LINES = re.compile(r"^ *\d+ \|.*|^ *\^+$|<non-verbose/>|^at \d+\(\d+\):", re.MULTILINE)


def translate(source: str, special_tokens: Mapping[str, int]) -> str:
    """`source` is StructuredOutputsParams as JSON."""
    fields = json.loads(source)
    try:
        grammar = _answer(fields, Lark(special_tokens))
    except KeyError as error:
        raise ValueError(f"{error} is missing") from None
    except (TypeError, AttributeError, RecursionError) as error:
        raise ValueError(error) from None
    if (end := fields["thinking_end"]) is None:
        return grammar
    is_lark, start = not grammar.lstrip().startswith("{"), fields["thinking_start"]
    answer, *others = [{"lark_grammar": grammar}] if is_lark else json.loads(grammar)["grammars"]
    lark = Lark(special_tokens)
    thought = rf"({lark.literal(start or '')} {lark.text_until(end)} /\n{{1,2}}/?)"
    rules = lark.grammar(f"{thought}{'?' if start else ''} @answer")
    return json.dumps(
        {"grammars": [{"lark_grammar": rules}, {**answer, "name": "answer"}, *others]}
    )


def build(tokenizer: LLTokenizer, grammar: str) -> tuple[LLMatcher, bytes]:
    """A matcher at the grammar's start, and its first mask."""
    limits = llguidance.LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
    mask = matcher.compute_bitmask()
    if matcher.is_error():
        raise ValueError(describe_error(matcher))
    return matcher, mask


def describe_error(matcher: LLMatcher) -> str:
    return " ".join(_SOURCE_LINES.sub("", matcher.get_error()).split())[:300]


def _answer(fields: dict[str, Any], lark: Lark) -> str:
    if fields["structural_tag"] is not None:
        return structural_tags.to_lark(fields["structural_tag"], lark)
    if fields["regex"] is not None:
        return llguidance.grammar_from("regex", fields["regex"])
    if fields["choice"] is not None:
        choices = (json.dumps(choice, ensure_ascii=False) for choice in fields["choice"])
        return llguidance.grammar_from("lark", "start: " + " | ".join(choices))
    if fields["grammar"] is not None:
        return llguidance.grammar_from("grammar", fields["grammar"])
    schema = {"type": "object"} if fields["json"] is None else fields["json"]
    layout: Any = {"whitespace_flexible": False}
    if not fields["disable_any_whitespace"]:
        pattern = fields["whitespace_pattern"]
        layout = {"whitespace_pattern": JSON_WHITESPACE if pattern is None else pattern}
    text = schema if isinstance(schema, str) else json.dumps(schema)
    return LLMatcher.grammar_from_json_schema(text, defaults=layout)


def _main() -> None:
    """The first line of JSON describes the tokenizer, and each other has a grammar's fields."""
    os.nice(10)
    arguments, special_tokens = json.loads(sys.stdin.readline())
    tokenizer = LLTokenizer(**arguments)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":  # Others do not count mapped memory as data.
        data_pages = int(Path("/proc/self/statm").read_text().split()[5])
        most = data_pages * resource.getpagesize() + MEMORY_BYTES
        for kind, limit in (resource.RLIMIT_DATA, most), (resource.RLIMIT_STACK, _STACK_BYTES):
            with contextlib.suppress(ValueError):  # It is lower already.
                resource.setrlimit(kind, (limit, limit))
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        try:
            build(tokenizer, grammar := translate(line, special_tokens))
            print(json.dumps({"grammar": grammar}), flush=True)
        except ValueError as error:
            print(json.dumps({"error": str(error)}), flush=True)


if __name__ == "__main__":
    _main()
