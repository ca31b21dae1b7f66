"""Finds tool calls in a model's answer. What is not one stays text."""

import json
import re
from collections.abc import Sequence
from typing import Any

from jax_engine.serving.chat.arguments import Arguments, read_to_closing_bracket
from jax_engine.serving.chat.call_formats import ID, NAME, CallFormat, words
from jax_engine.serving.chat.parts import PartWriter
from jax_engine.serving.chat.scanner import Reading, Scanner

_STRING = r'"(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*"'
_NAME_FIRST = re.compile(
    rf'\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*({_STRING})\s*,'
    r'\s*"(?:arguments|parameters)"\s*:\s*'
)
_ARGUMENT_KEYS = ("arguments", "parameters")
_NOT_IN_NAMES = ' \t\r\n<>[{("'
# A JSON escape can spell one, and neither protocol can send it.
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")


def read_answer(scanner: Scanner, out: PartWriter, formats: Sequence[CallFormat]) -> Reading[None]:
    while (yield from _read_any(scanner, out, [each for each in formats if each.is_bare])):
        pass
    marked = [each for each in formats if not each.is_bare]
    triggers = dict.fromkeys(each.trigger for each in marked)
    while (yield from scanner.until(*triggers, write=out.content)):
        if not (yield from _read_any(scanner, out, marked)):
            out.content((yield from scanner.take_character()))


def read_arguments(
    scanner: Scanner, out: PartWriter, name: str, syntax: Arguments
) -> Reading[bool]:
    """The call starts with its arguments' first piece, so a head alone is no call."""
    earlier = out.num_calls

    def write(text: str) -> None:
        if out.num_calls == earlier:
            out.start_call(name)
        out.arguments(text)

    yield from syntax.read(scanner, (out.tools or {}).get(name, {}), write)
    return out.num_calls > earlier


def _read_any(scanner: Scanner, out: PartWriter, formats: Sequence[CallFormat]) -> Reading[bool]:
    """Reads one run of calls. If there is none, it takes nothing."""
    start = scanner.position
    for format in formats:
        if (yield from _read_call(scanner, out, format, format.start + format.head)):
            break
        scanner.position = start
    else:
        return False
    while True:
        yield from _skip(scanner, format.tail)
        start = scanner.position
        if not (yield from scanner.take_word(",")):
            yield from scanner.take_word(";")
        if not (yield from _read_call(scanner, out, format, format.head)):
            scanner.position = start
            yield from _skip(scanner, format.end)
            return True


def _skip(scanner: Scanner, text: str) -> Reading[None]:
    for word in words(text):
        yield from scanner.take_word(word, or_cut=True)


def _read_call(scanner: Scanner, out: PartWriter, format: CallFormat, head: str) -> Reading[bool]:
    found = {}
    for word, following in zip(words(head), [*words(head)[1:], " "], strict=False):
        if word in (NAME, ID):
            yield from scanner.skip_space()
            found[word] = yield from scanner.text_until(*_NOT_IN_NAMES, following[0])
        if not (found[word] if word in found else (yield from scanner.take_word(word))):
            return False
    if NAME in found:
        return (yield from read_arguments(scanner, out, found[NAME], format.arguments))
    return (yield from _read_object(scanner, out, format))


def _read_object(scanner: Scanner, out: PartWriter, format: CallFormat) -> Reading[bool]:
    """If the name comes first, as models write it, the arguments stream."""

    def is_name(name: Any) -> bool:
        if not isinstance(name, str) or not name or _LONE_SURROGATE.search(name):
            return False
        # Bare JSON may simply be an answer. In tags, a wrong name is for the client to correct.
        return not format.is_bare or name in (out.tools or ())

    if not (yield from scanner.take_word("{")):
        return False
    start = scanner.position
    head = _NAME_FIRST.fullmatch((yield from scanner.text_until(*"{}<")))
    is_named = head and is_name(name := json.loads(head[1]))
    if is_named and (yield from read_arguments(scanner, out, name, format.arguments)):
        yield from read_to_closing_bracket(scanner, len)
        return True

    scanner.position = start
    yield from read_to_closing_bracket(scanner, len)
    try:
        call = json.loads("{" + scanner.since(start))
    except (ValueError, RecursionError):
        return False
    arguments: Any = next((call[key] for key in _ARGUMENT_KEYS if key in call), {})
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments or {}, ensure_ascii=False)
    is_call = call.keys() <= {"name", "type", "id", *_ARGUMENT_KEYS} and is_name(call.get("name"))
    if not is_call or _LONE_SURROGATE.search(arguments):
        return False
    out.start_call(call["name"])
    out.arguments(arguments)
    return True
