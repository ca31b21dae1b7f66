"""Translates a structural tag, in XGrammar's format or in its older one, to Lark."""

import json
from typing import Any

import llguidance
from llguidance.gbnf_to_lark import any_to_lark

from jax_engine.requests.grammar.lark import NOTHING, Lark, text_without
from jax_engine.requests.grammar.styles import styled_object

_REPEATS = {"optional": "?", "star": "*", "plus": "+"}
_KEYS = {
    "const_string": {"value"},
    "json_schema": {"json_schema", "style"},
    "qwen_xml_parameter": {"json_schema"},
    "any_text": {"excludes"},
    "regex": {"pattern"},
    "grammar": {"grammar"},
    "sequence": {"elements"},
    "or": {"elements"},
    "tag": {"begin", "content", "end"},
    "triggered_tags": {"triggers", "tags", "at_least_one", "stop_after_first", "excludes"},
    "tags_with_separator": {"tags", "separator", "at_least_one", "stop_after_first"},
    **{name: {"content"} for name in _REPEATS},
}


def to_lark(structural_tag: str, lark: Lark) -> str:
    match json.loads(structural_tag):
        case {"format": given}:
            pass
        case {"structures": list(structures), "triggers": triggers}:
            tags = [
                {
                    "begin": each["begin"],
                    "content": {"type": "json_schema", "json_schema": each.get("schema") or {}},
                    "end": each["end"],
                }
                for each in structures
            ]
            given = {"type": "triggered_tags", "triggers": triggers, "tags": tags}
        case _:
            raise ValueError("a structural_tag needs a format, or structures and triggers")
    return lark.grammar(_format(lark, given, ""))


def _format(lark: Lark, given: Any, end: str) -> str:
    """Matches the format and then the text `end`, which is what ends free text."""
    if not isinstance(given, dict) or (kind := given.get("type")) not in _KEYS:
        raise ValueError(f"a format's type must be one of {', '.join(_KEYS)}")
    if unknown := given.keys() - {"type"} - _KEYS[kind]:
        raise ValueError(f"{min(unknown)!r} is not supported in a format of type {kind}")
    match kind:
        case "any_text":
            return lark.text_until(end, text_without(given.get("excludes", ())))
        case "or":
            return lark.one_of(_format(lark, each, end) for each in given["elements"])
        case "sequence":
            return _sequence(lark, given["elements"], end)
        case "triggered_tags":
            return _triggered_tags(lark, given, end)
    return f"{_closed_format(lark, given)} {lark.literal(end)}"


def _closed_format(lark: Lark, given: dict[str, Any]) -> str:
    match given["type"]:
        case "const_string":
            return lark.literal(given["value"])
        case "json_schema" if given.get("style", "json") == "json":
            return lark.json(given["json_schema"])
        case "json_schema" | "qwen_xml_parameter":
            return styled_object(lark, given["json_schema"], given.get("style", "qwen_xml"))
        case "regex":
            return f"/{llguidance.regex_to_lark(given['pattern'], '')}/"
        case "grammar":
            return lark.rule(f"%lark {{\n{any_to_lark(given['grammar'])}\n}}")
        case "tag":
            return _tag(lark, given)
        case "tags_with_separator":
            tag = lark.one_of(_tag(lark, each) for each in given["tags"])
            more = f"({lark.literal(given['separator'])} {tag})*"
            tags = lark.rule(tag if given.get("stop_after_first") else f"{tag} {more}")
            return tags if given.get("at_least_one") else f"{tags}?"
    return lark.rule(_format(lark, given["content"], "")) + _REPEATS[given["type"]]


def _sequence(lark: Lark, elements: list[Any], end: str) -> str:
    parts = []
    for element in reversed(elements):
        match element:
            case {"type": "const_string", "value": str(value)}:
                end = value + end
            case {"type": "tag", "begin": str(begin)}:
                parts += [lark.literal(end), _tag(lark, element, len(begin))]
                end = begin
            case {"type": "any_text" | "triggered_tags"} if parts and not end:
                raise ValueError(f"{element['type']} must be last, or before a string or a tag")
            case _:
                parts.append(_format(lark, element, end))
                end = ""
    return " ".join([lark.literal(end), *reversed(parts)])


def _tag(lark: Lark, tag: dict[str, Any], skipped: int = 0) -> str:
    """Without the first `skipped` characters."""
    ends = tag["end"] if isinstance(tag["end"], list) else [tag["end"]]
    content = lark.one_of(_format(lark, tag["content"], end) for end in ends)
    return f"{lark.literal(tag['begin'][skipped:])} {content}"


def _triggered_tags(lark: Lark, given: dict[str, Any], end: str) -> str:
    """Free text, in which a trigger must go on as one of the tags that begin with it."""
    tags, triggers = given["tags"], given["triggers"]
    if not all(triggers) or not all(tag["begin"].startswith(tuple(triggers)) for tag in tags):
        raise ValueError("each tag's begin must start with a trigger")
    pattern, at_once, after_text = text_without(given.get("excludes", ())), [], []
    for trigger in triggers:
        own = (tag for tag in tags if tag["begin"].startswith(trigger))
        rest = lark.one_of(_tag(lark, tag, len(trigger)) for tag in own)
        at_once.append(f"{lark.literal(trigger)} {rest}")
        after_text.append(f"{lark.text_until(trigger, pattern)} {rest}")
    first = lark.one_of(at_once) if given.get("at_least_one") else NOTHING
    later, last = lark.one_of(after_text), lark.text_until(end, pattern)
    if not given.get("stop_after_first"):
        return f"{first} {later}* {last}"
    if given.get("at_least_one"):
        return f"{first} {lark.literal(end)}"
    return lark.one_of([f"{later} {lark.literal(end)}", last])
