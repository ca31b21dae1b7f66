"""A request's tools, and the grammars, in Lark, that constrain a model to calls of them."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from jax_engine.serving.chat.tool_calls import CallFormat

_ANY_OBJECT = {"type": "object"}
_ANY_TEXT = r"/(.|\n)*/"
_LOOKAROUND = re.compile(r"\(\?<?[=!]|\\[1-9bB]")  # With back references and word boundaries.


@dataclass(frozen=True)
class Tool:
    """A function that the model may call."""

    name: str
    schema: dict[str, Any]
    is_strict: bool


def forced_calls(tools: list[Tool], *, parallel: bool) -> str:
    """A list of calls, and nothing else."""
    more = '(", " call)*' if parallel else ""
    return f'start: "[" call {more} "]"\n' + _call_rule(tools, "parameters", all_strict=True)


def optional_calls(
    tools: list[Tool],
    style: CallFormat,
    answer: dict[str, Any] | None,
    added_tokens: Collection[str],
) -> str:
    """Calls in the model's own style, or else an answer: free text, or JSON of that schema."""

    def marker(text: str) -> str:
        return text if text in added_tokens else json.dumps(text)

    rules = [_call_rule(tools, style.arguments_key, all_strict=False)]
    if not style.opener:
        # Free text must not begin as a call does, or it would be read as one.
        otherwise = r"/[^{\[<,;\s](.|\n)*/" if answer is None else _json(answer)
        return "\n".join([f'start: call ("; " call)* | {otherwise}', *rules])
    opener = marker(style.opener)
    rules.append(f'body: "\\n" call "\\n" {marker(style.closer)}')
    if answer is not None:
        start = f'start: {opener} body ("\\n" {opener} body)* | {_json(answer)}'
        return "\n".join([start, *rules])
    lazy = "" if style.opener in added_tokens else "[lazy]"
    rules += [f"opening{lazy}: TEXT {opener}", f"TEXT: {_ANY_TEXT}"]
    return "\n".join(["start: (opening body)* TEXT", *rules])


def _call_rule(tools: list[Tool], arguments_key: str, *, all_strict: bool) -> str:
    def call(tool: Tool) -> str:
        head = f'{{"name": {json.dumps(tool.name, ensure_ascii=False)}, "{arguments_key}": '
        schema = tool.schema if all_strict or tool.is_strict else _ANY_OBJECT
        arguments = _json(schema, lenient=not tool.is_strict)
        return f'{json.dumps(head, ensure_ascii=False)} {arguments} "}}"'

    return "call: " + " | ".join(map(call, tools))


def _json(schema: dict[str, Any], *, lenient: bool = False) -> str:
    """Each schema is a document of its own, so its references resolve.

    If it is `lenient`, the keywords that a grammar cannot enforce are left to the model.
    """
    settings = {"whitespace_pattern": " ?", "lenient": lenient, "coerce_one_of": lenient}
    schema = _without_lookarounds(schema) if lenient else schema
    return "%json " + json.dumps({**schema, "x-guidance": settings})


def _without_lookarounds(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_without_lookarounds, value))
    if not isinstance(value, dict):
        return value
    return {
        key: each if key in ("const", "enum") else _without_lookarounds(each)
        for key, each in value.items()
        if not (key == "pattern" and isinstance(each, str) and _LOOKAROUND.search(each))
    }
