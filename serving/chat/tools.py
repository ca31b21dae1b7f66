"""A request's tools, and the structural tags that constrain a model to calls of them."""

import json
import re
from dataclasses import dataclass
from typing import Any

from jax_engine.serving.chat.call_formats import HARMONY, ID, NAME, CallFormat
from jax_engine.serving.chat.reasoning import HARMONY_TAGS

Json = dict[str, Any]
_ANY_OBJECT = {"type": "object"}
_LOOKAROUND = re.compile(r"\(\?<?[=!]|\\[1-9bB]")  # With back references and word boundaries.


@dataclass(frozen=True)
class Tool:
    """A function that the model may call."""

    name: str
    schema: Json
    is_strict: bool


def forced_calls(tools: list[Tool], format: CallFormat, *, parallel: bool) -> Json:
    """Calls, and nothing else."""
    calls = [_call(tool, format, tool.schema) for tool in tools]
    return _sequence(format.start, _repeated(calls, format, parallel), format.end)


def optional_calls(
    tools: list[Tool], format: CallFormat, answer: Json | None, *, parallel: bool
) -> Json:
    """Calls, or else an answer: free text, or JSON of that schema."""
    each = [_call(x, format, x.schema if x.is_strict else _ANY_OBJECT) for x in tools]
    calls = _sequence(format.start, _repeated(each, format, parallel), format.end)
    otherwise: Json = {"type": "any_text"} if answer is None else _json(answer)
    if format is HARMONY:
        return _one_of([calls, _sequence(HARMONY_TAGS.answer_header, otherwise)])
    if answer is not None:
        return _one_of([calls, otherwise])
    if format.is_bare:  # Free text must not begin as a call does, or it would be read as one.
        return _one_of([calls, {"type": "regex", "pattern": r"[^{\[<\s](.|\n)*"}])
    # Free text may come before each call, or before each run of calls if those have a start.
    begin, rest = format.trigger, format.start.removeprefix(format.trigger)
    if format.start:
        content = _sequence(rest, _repeated(each, format, parallel))
    else:
        content = _one_of([_sequence(head.removeprefix(begin), *more) for head, *more in each])
    tag = {"begin": begin, "content": content, "end": format.end}
    once = {"stop_after_first": not parallel}
    return {"type": "triggered_tags", "triggers": [begin], "tags": [tag], **once}


def _call(tool: Tool, format: CallFormat, schema: Json) -> list[Any]:
    """The texts and formats that make it up. The first is a text."""
    arguments = {**_json(schema, lenient=not tool.is_strict), "style": format.arguments.style}
    if NAME not in format.head:
        name = json.dumps(tool.name, ensure_ascii=False)
        head = f'{format.head}{{"name": {name}, "{format.arguments_key}": '
        return [head, arguments, "}" + format.tail]
    before, has_id, after = format.head.partition(ID)
    own_id = [{"type": "regex", "pattern": format.id_pattern}, after] if has_id else []
    return [before.replace(NAME, tool.name), *own_id, arguments, format.tail]


def _repeated(calls: list[list[Any]], format: CallFormat, parallel: bool) -> Json:
    tags = [{"begin": head, "content": _sequence(*rest), "end": ""} for head, *rest in calls]
    counts = {"at_least_one": True, "stop_after_first": format is HARMONY or not parallel}
    return {"type": "tags_with_separator", "tags": tags, "separator": format.separator, **counts}


def _sequence(*elements: str | Json) -> Json:
    formats = [{"type": "const_string", "value": x} if isinstance(x, str) else x for x in elements]
    return {"type": "sequence", "elements": formats}


def _one_of(elements: list[Json]) -> Json:
    return {"type": "or", "elements": elements}


def _json(schema: Json, *, lenient: bool = False) -> Json:
    """If it is `lenient`, the keywords that a grammar cannot enforce are left to the model."""
    settings = {"whitespace_pattern": " ?", "lenient": lenient, "coerce_one_of": lenient}
    schema = _without_lookarounds(schema) if lenient else schema
    own = schema.get("x-guidance")
    settings |= own if isinstance(own, dict) else {}
    return {"type": "json_schema", "json_schema": {**schema, "x-guidance": settings}}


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
