"""Reads a file of prompts, as editors and scripts save them."""

import codecs
import dataclasses
import io
import json
import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

from jax_engine import InvalidInputError, SamplingParams, StructuredOutputsParams

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_PROMPT_KEYS = ("prompt", "prompt_token_ids", "messages")
_SAMPLING_KEYS = [field.name for field in dataclasses.fields(SamplingParams)]
_CHAT_KEYS = {"tools": list, "chat_template_kwargs": dict}
_DEEPEST = 200  # Well within what Python can write to the results, and read back.
_TOO_MUCH = "its JSON is too deep, or has a number that is too long"
# Bytes that cannot be decoded become a lone surrogate, so that only their own line fails.
_MARK_DAMAGE = "jax-engine.mark"
_DAMAGE = re.compile("[\ud800-\udfff]")
codecs.register_error(_MARK_DAMAGE, lambda error: ("\udcff", error.end))


class Line(NamedTuple):
    """A line of the input file."""

    number: int
    text: str
    is_json: bool


class LineRequest(NamedTuple):
    """The prompt and the parameters that a line asks for."""

    given: Any  # The line's text, or its JSON value.
    prompt: Any  # As the engine takes it. A list is a conversation.
    sampling: dict[str, Any]
    chat_options: dict[str, Any]
    cache_salt: Any
    unused_keys: list[str]

    def params(self, defaults: SamplingParams, seed: int | None) -> SamplingParams:
        try:
            return dataclasses.replace(defaults, **{"seed": seed, **self.sampling})
        except InvalidInputError:
            raise
        except (ValueError, OverflowError):
            raise InvalidInputError(_TOO_MUCH) from None


def read_lines(name: str) -> list[Line]:
    """All that are not blank. The name - is standard input."""
    try:
        content = sys.stdin.buffer.read() if name == "-" else Path(name).expanduser().read_bytes()
    except OSError as error:
        raise InvalidInputError(f"cannot read {name}: {error.strerror}") from None
    text = content.decode(json.detect_encoding(content), _MARK_DAMAGE)
    # Files that were joined have a byte-order mark where each began.
    texts = (each.removesuffix("\n").removeprefix("\ufeff") for each in io.StringIO(text, None))
    lines = [(number, each) for number, each in enumerate(texts, 1) if each.strip()]
    if not lines:
        raise InvalidInputError(f"{name} has no prompts")
    suffix, first = Path(name).suffix.lower(), lines[0][1].strip()
    is_json = suffix in _JSON_SUFFIXES or (suffix != ".txt" and first.startswith('{"'))
    if is_json and len(lines) > 1 and first.startswith(("[", "{")) and _is_json(text):
        raise InvalidInputError(f"{name} is one JSON value: give each prompt a line of its own")
    return [Line(number, each, is_json) for number, each in lines]


def parse(line: Line, *, as_chat: bool) -> LineRequest:
    if _DAMAGE.search(line.text):
        raise InvalidInputError("it is not valid Unicode: save the file as UTF-8")
    try:
        given = json.loads(line.text) if line.is_json else line.text
    except json.JSONDecodeError as error:
        raise InvalidInputError(f"it is not JSON: {error.msg}, at column {error.colno}") from None
    except (ValueError, RecursionError):
        raise InvalidInputError(_TOO_MUCH) from None
    if _is_deeper(given, _DEEPEST):
        raise InvalidInputError(_TOO_MUCH)
    fields = {"prompt": given} if isinstance(given, str) else given
    if not isinstance(fields, dict):
        raise InvalidInputError("it must be a JSON object or a string")
    fields = _without_nulls(fields)
    sampling = {key: _from_table(fields.pop(key)) for key in _SAMPLING_KEYS if key in fields}
    if isinstance(structure := sampling.get("structured_outputs"), dict):
        known = [field.name for field in dataclasses.fields(StructuredOutputsParams)]
        if unknown := [key for key in structure if key not in known]:
            raise InvalidInputError(f"structured_outputs has no field {unknown[0]!r}")
        sampling["structured_outputs"] = StructuredOutputsParams(**structure)
    prompt, salt = _prompt_in(fields, as_chat), fields.pop("cache_salt", None)
    chat_options = {
        key: fields.pop(key)
        for key, kind in _CHAT_KEYS.items()
        if isinstance(prompt, list) and isinstance(fields.get(key), kind)
    }
    unused = [key for key in fields if key not in _PROMPT_KEYS]
    return LineRequest(given, prompt, sampling, chat_options, salt, unused)


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def _from_table(value: Any) -> Any:
    """A table with gaps is saved with floats for its integers, and nulls for absent fields."""
    if isinstance(value, list):
        return list(map(_from_table, value))
    if isinstance(value, dict):
        return _without_nulls(value)
    # A larger float may not be the integer that was meant.
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return int(value) if is_whole else value


def _is_deeper(value: Any, depth: int) -> bool:
    level = [value]
    for _ in range(depth):
        nests = (each for each in level if isinstance(each, list | dict))
        level = [x for nest in nests for x in (nest.values() if isinstance(nest, dict) else nest)]
        if not level:
            return False
    return True


def _prompt_in(fields: dict[str, Any], as_chat: bool) -> Any:
    if len(keys := [key for key in _PROMPT_KEYS if key in fields]) != 1:
        raise InvalidInputError(f"it needs exactly one of the keys {', '.join(_PROMPT_KEYS)}")
    key, value = keys[0], fields[keys[0]]
    if key == "messages" or (key == "prompt" and isinstance(value, list)):  # As TRL's datasets.
        are_messages = isinstance(value, list) and all(isinstance(each, dict) for each in value)
        if not (are_messages and value and "role" in value[0]):
            raise InvalidInputError(f"{key} must be a list of objects with a role and a content")
        return value
    if key == "prompt_token_ids":
        return {key: _from_table(value)}
    return [{"role": "user", "content": value}] if as_chat else {key: value}


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
