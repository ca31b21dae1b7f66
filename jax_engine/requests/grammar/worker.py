"""Turns structured_outputs into an llguidance matcher.

Run as a script, it tries each grammar on its input within limits on time and memory, and dies on
one that exceeds them. It imports nothing of the engine, so that it starts quickly.
"""

import contextlib
import json
import os
import re
import resource
import signal
import sys
from pathlib import Path
from typing import Any

import llguidance
from llguidance import LLMatcher, LLTokenizer

CPU_SECONDS = 5
MEMORY_BYTES = 256 * 2**20
_STACK_BYTES = 8 * 2**20
# Allows any usual indentation, but keeps a model from generating endless white space.
_JSON_WHITESPACE = r"[ \t]?|(\r?\n){1,2}[ \t]{0,32}"
_SOURCE_LINES = re.compile(r"^ *\d+ \|.*|^ *\^+$|<non-verbose/>|^at \d+\(\d+\):", re.MULTILINE)


def translate(source: str) -> str:
    """`source` is StructuredOutputsParams as JSON, with the reasoning tags spelled in Lark."""
    fields = json.loads(source)
    try:
        grammar = _answer(fields)
    except (TypeError, RecursionError) as error:
        raise ValueError(error) from None
    if (end := fields["thinking_end"]) is None:
        return grammar
    is_lark, start = not grammar.lstrip().startswith("{"), fields["thinking_start"]
    answer, *others = [{"lark_grammar": grammar}] if is_lark else json.loads(grammar)["grammars"]
    rules = (
        f"start: ({start or ''} thought /\\n{{1,2}}/?){'?' if start else ''} @answer",
        # A lazy rule ends at the first match. A special token is no text, and needs no help.
        f"thought{'' if end.startswith('<') else '[lazy]'}: TEXT {end}",
        "TEXT: /(.|\\n)*/",
    )
    whole = [{"lark_grammar": "\n".join(rules)}, {**answer, "name": "answer"}, *others]
    return json.dumps({"grammars": whole})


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


def _answer(fields: dict[str, Any]) -> str:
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
        layout = {"whitespace_pattern": _JSON_WHITESPACE if pattern is None else pattern}
    text = schema if isinstance(schema, str) else json.dumps(schema)
    return LLMatcher.grammar_from_json_schema(text, defaults=layout)


def _main() -> None:
    """The first line of JSON has the tokenizer's arguments, and each other a grammar's fields."""
    os.nice(10)
    tokenizer = LLTokenizer(**json.loads(sys.stdin.readline()))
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
            build(tokenizer, grammar := translate(line))
            print(json.dumps({"grammar": grammar}), flush=True)
        except ValueError as error:
            print(json.dumps({"error": str(error)}), flush=True)


if __name__ == "__main__":
    _main()
