"""The ways in which models write a call's arguments. Each is read into JSON, as it arrives."""

import ast
import json
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from jax_engine.serving.chat.scanner import Reading, Scanner, Write

Schema = dict[str, Any]
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_JSON_WORDS = {"true": True, "false": False, "null": None}
_TYPES = {dict: "object", list: "array", bool: "boolean", int: "number", float: "number"}
_TYPES |= {type(None): "null", str: "string"}


class Arguments(Protocol):
    """One syntax."""

    @property
    def style(self) -> str:
        """Its name in a structural tag."""

    def read(self, scanner: Scanner, schema: Schema, write: Write) -> Reading[None]:
        """Writes nothing if what follows is not in this syntax."""


class JsonArguments:
    """A JSON object, which is passed on as it is."""

    style: ClassVar = "json"

    def read(self, scanner: Scanner, schema: Schema, write: Write) -> Reading[None]:
        if (yield from scanner.take_word("{")):
            write("{")
            yield from read_to_closing_bracket(scanner, write)


@dataclass(frozen=True)
class TaggedArguments:
    """Each key and value stands between tags. Strings have no quotes, so the schema types them."""

    style: str
    before_key: str
    after_key: str
    before_value: str
    after_value: str
    end: str  # What follows the last.
    padding: str = ""  # May stand on each side of a value.

    def read(self, scanner: Scanner, schema: Schema, write: Write) -> Reading[None]:
        if not (yield from scanner.sees(self.before_key, self.end)):
            return
        write("{")
        separator, ends = "", (self.padding + self.after_value, self.after_value)
        while (yield from scanner.take_word(self.before_key)):
            key = (yield from scanner.text_until(self.after_key)).strip()
            if not (yield from scanner.take(self.after_key)):
                return
            if self.before_value:
                yield from scanner.take_word(self.before_value)
            yield from scanner.take(self.padding)
            write(f"{separator}{_dumps(key)}: ")
            separator, properties = ", ", schema.get("properties")
            types = {*_types(properties.get(key), schema)} if isinstance(properties, dict) else None
            if types == {"string"}:
                end = yield from _read_string(scanner, write, *ends)
            else:
                start, end = scanner.position, (yield from scanner.until(*ends))
                write(_typed(scanner.since(start), types) if end else "")
                yield from scanner.take(end)
            if not end:
                return
        if (yield from scanner.take_word(self.end)):  # Or else it was cut short, and must look so.
            write("}")


class GemmaArguments:
    """JSON's brackets, with bare keys, and with a token of its own around each string."""

    style: ClassVar = "gemma4"
    quote: ClassVar = '<|"|>'
    end: ClassVar = "<tool_call|>"

    def read(self, scanner: Scanner, schema: Schema, write: Write) -> Reading[None]:
        if not (yield from scanner.sees("{")):
            return
        depth = 0
        while True:
            start = scanner.position
            mark = yield from scanner.until(self.quote, self.end, *"{}[],:")
            if mark in ("", self.end):
                return
            if word := scanner.since(start).strip():
                write(_dumps(word.strip('"')) if mark == ":" else _gemma_word(word))
            yield from scanner.take(mark)
            if mark == self.quote:
                yield from _read_string(scanner, write, self.quote)
                continue
            write(mark + " " * (mark in ",:"))
            if not (depth := depth + (mark in "{[") - (mark in "}]")):
                return


class PythonArguments:
    """Keywords in parentheses, with literals of Python or JSON. They come all at once."""

    style: ClassVar = "pythonic"

    def read(self, scanner: Scanner, schema: Schema, write: Write) -> Reading[None]:
        start = scanner.position
        if (yield from scanner.take("(")):
            yield from read_to_closing_bracket(scanner, len, quotes="\"'")
            match _parse_python(f"f{scanner.since(start)}"):
                case ast.Call(args=[], keywords=keywords) if all(each.arg for each in keywords):
                    keys: list[Any] = [ast.Constant(each.arg) for each in keywords]
                    if text := _python_as_json(ast.Dict(keys, [x.value for x in keywords])):
                        write(text)


def read_to_closing_bracket(scanner: Scanner, write: Write, quotes: str = '"') -> Reading[None]:
    """Also stops at what cannot be in a value, as when the model has left out a brace."""
    depth = 1
    while depth and (mark := (yield from scanner.until(*"{[(}])<\\", *quotes, write=write))):
        if mark in "<\\":
            return
        write((yield from scanner.take_character()))
        depth += (mark in "{[(") - (mark in "}])")
        while mark in quotes and (yield from scanner.until(mark, "\\", write=write)):
            write(taken := (yield from scanner.take_character()))
            if taken == mark:
                break
            write((yield from scanner.take_character()))


def _read_string(scanner: Scanner, write: Write, *ends: str) -> Reading[str]:
    write('"')
    if end := (yield from scanner.until(*ends, write=lambda text: write(_dumps(text)[1:-1]))):
        write('"')
        yield from scanner.take(end)
    return end


def _gemma_word(word: str) -> str:
    """A string that has JSON's quotes by mistake loses them."""
    return _dumps(word[1:-1]) if word[0] == word[-1] == '"' else _typed(word, None)


def _typed(text: str, types: set[str] | None) -> str:
    """The JSON of a bare value. It is a string unless it spells a value of an allowed type."""
    bare = _PYTHON_WORDS.get(text.strip(), text.strip())
    try:
        value = json.loads(bare, parse_constant=int)  # Which refuses NaN.
    except (ValueError, RecursionError):
        is_python = bare.startswith(("[", "{")) and types and types & {"array", "object"}
        return (_python_as_json(_parse_python(bare)) if is_python else "") or _dumps(text)
    kind = _TYPES[type(value)]
    return bare if kind != "string" and (not types or kind in types) else _dumps(text)


def _types(schema: Any, root: Schema, depth: int = 0) -> Iterator[str]:
    """The JSON types that a schema names. It is the client's, so it may be anything."""
    if not isinstance(schema, dict) or depth > 3:
        return

    def items(key: str) -> list[Any]:
        is_list = isinstance(value := schema.get(key), list) and key != "const"
        return schema[key][:64] if is_list else [value] * (key in schema)

    yield from ("number" if each == "integer" else str(each) for each in items("type"))
    yield from (_TYPES[type(each)] for each in [*items("enum"), *items("const")])
    yield from ["null"] * (schema.get("nullable") is True)
    target: Any = root if "$ref" in schema else None
    for part in str(schema.get("$ref")).split("/")[1:]:
        target = target.get(part) if isinstance(target, dict) else None
    for each in [target, *items("anyOf"), *items("oneOf"), *items("allOf")][: 64 >> 2 * depth]:
        yield from _types(each, root, depth + 1)


def _parse_python(text: str) -> ast.expr | None:
    try:
        with warnings.catch_warnings(action="ignore"):  # Of unknown escapes.
            return ast.parse(text, mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _python_as_json(node: ast.expr | None) -> str:
    """Empty unless it is a literal that JSON can hold."""

    class JsonWords(ast.NodeTransformer):
        """Reads `true`, `false` and `null` as constants."""

        def visit_Name(self, node: ast.Name) -> ast.expr:
            return ast.Constant(_JSON_WORDS[node.id])

    try:
        return _dumps(ast.literal_eval(JsonWords().visit(node))).encode().decode() if node else ""
    except (ValueError, TypeError, KeyError, RecursionError):
        return ""


def _dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)
