"""Grammars for an object that follows a JSON schema, but is written as a model's tool calls are."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import llguidance

from jax_engine.requests.grammar.lark import ANY_TEXT, NOTHING, Lark, text_without

Schema = dict[str, Any]
_TYPES = ["string", "number", "boolean", "null", "array", "object"]
_ANY_KEY = "/[A-Za-z0-9_.-]+/"
# Keywords that are enforced only where a value is written as JSON.
_JSON_ONLY = {
    *("allOf", "not", "if", "format", "prefixItems", "contains", "uniqueItems", "propertyNames"),
    *("patternProperties", "minProperties", "maxProperties", "dependentRequired"),
}


@dataclass(frozen=True, kw_only=True)
class Style:
    """The text around an object's members."""

    start: str = ""
    end: str = ""
    before_key: str = ""
    after_key: tuple[str, ...]  # A line break may stand between these.
    after_value: str = ""
    separator: str = ""
    has_line_breaks: bool = False  # Whether one may also stand around each member.
    # What stands around a string: nothing, JSON's quotes, or a token that needs no escapes. In the
    # last case nested objects are in this style too, and keys are sorted.
    quote: str = ""


STYLES = {
    "qwen_xml": Style(
        before_key="<parameter=", after_key=(">\n",), after_value="\n</parameter>", separator="\n"
    ),
    "glm_xml": Style(
        before_key="<arg_key>",
        after_key=("</arg_key>", "<arg_value>"),
        after_value="</arg_value>",
        has_line_breaks=True,
    ),
    "gemma4": Style(start="{", end="}", after_key=(":",), separator=",", quote='<|"|>'),
    "pythonic": Style(start="(", end=")", after_key=("=",), separator=", ", quote='"'),
}


def styled_object(lark: Lark, schema: Schema | bool, style: str) -> str:
    if style not in STYLES:
        raise ValueError(f"a schema's style must be json or one of {', '.join(STYLES)}")
    return _Writer(lark, {} if isinstance(schema, bool) else schema, style).root()


class _Writer:
    """Writes the rules for one schema."""

    def __init__(self, lark: Lark, root: Schema, style: str) -> None:
        self._lark, self._root, self._name, self._style = lark, root, style, STYLES[style]
        self._settings = root.get("x-guidance", {})
        self._nests = self._style.quote not in ("", '"')
        self._values: dict[str, str] = {}  # A schema may refer to itself.

    def root(self) -> str:
        objects = (each for each in self._branches(self._root) if each["type"] == "object")
        return self._lark.one_of(map(self._object, objects))

    def _object(self, schema: Schema) -> str:
        self._check(schema)
        lark, style, required = self._lark, self._style, schema.get("required", [])
        others = schema.get("additionalProperties", True)
        properties = {**dict.fromkeys(required, others), **schema.get("properties", {})}
        keys = [*schema.get("properties", {}), *required]
        keys = sorted(set(keys), key=str.lower if self._nests else keys.index)
        separator, first, rest = lark.literal(style.separator), NOTHING, NOTHING
        if not keys and others is not False:
            member = self._member(_ANY_KEY, others)
            first = lark.rule(f"({member} ({separator} {member})*)?")
        for key in reversed(keys):  # `first` and `rest` match the members from this one on.
            member = self._member(lark.literal(key), properties[key])
            is_optional = key not in required
            first = lark.rule(f"{member} {rest}" + f" | {first}" * is_optional)
            rest = lark.rule(f"({separator} {member}){'?' * is_optional} {rest}")
        line_break = r'"\n"?' * style.has_line_breaks
        return f"{lark.literal(style.start)} {line_break} {first} {lark.literal(style.end)}"

    def _member(self, key: str, schema: Schema | bool) -> str:
        lark, style = self._lark, self._style
        after_key = r' "\n"? '.join(map(lark.literal, style.after_key))
        words = lark.literal(style.before_key), key, after_key, self._value(schema)
        return lark.rule(" ".join([*words, r'"\n"?' * style.has_line_breaks]))

    def _value(self, schema: Schema | bool) -> str:
        """With the style's `after_value`."""
        if self._style.quote == '"':
            return self._json(schema)
        if (key := json.dumps(schema)) not in self._values:
            name = self._values[key] = self._lark.rule()
            self._lark.rule(self._lark.one_of(map(self._branch, self._branches(schema))), name)
        return self._values[key]

    def _branch(self, schema: Schema) -> str:
        if schema["type"] == "string":
            return self._string(schema)
        if self._nests and schema["type"] == "object":
            return self._object(schema)
        if self._nests and schema["type"] == "array":
            return self._array(schema)
        return f"{self._json(schema)} {self._lark.literal(self._style.after_value)}"

    def _string(self, schema: Schema) -> str:
        lark, quote = self._lark, self._style.quote
        end = quote or self._style.after_value
        if "const" in schema:
            return lark.literal(quote + schema["const"] + end)
        self._check(schema)
        least, most = schema.get("minLength", 0), schema.get("maxLength", "")
        patterns = [rf"/(.|\n){{{least},{most}}}/", text_without([end.strip()])]
        if (pattern := schema.get("pattern")) is not None:
            inner = llguidance.regex_to_lark(pattern.removeprefix("^").removesuffix("$"), "dw")
            before, after = (ANY_TEXT * (not x) for x in (pattern[:1] == "^", pattern[-1:] == "$"))
            patterns.append(f"({before} /{inner}/ {after})")
        return f"{lark.literal(quote)} {lark.text_until(end, ' & '.join(patterns))}"

    def _array(self, schema: Schema) -> str:
        self._check(schema)
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        if most == 0:
            return '"[" "]"'
        item = self._value(schema.get("items", True))
        count = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        more = "" if most == 1 else f'("," {item}){count}'
        return f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _json(self, schema: Schema | bool) -> str:
        """References start from the whole schema, so that goes along."""
        own = {} if isinstance(schema, bool) else schema
        if '"$ref"' in json.dumps(own):
            text = json.dumps({**own, "$defs": {"root": self._root}})
            own = json.loads(text.replace('"$ref": "#', '"$ref": "#/$defs/root'))
        return self._lark.json({**own, "x-guidance": self._settings})

    def _branches(self, schema: Schema | bool) -> Iterator[Schema]:
        """Schemas of one type each, of which a value matches any."""
        if isinstance(schema, bool):
            yield from self._branches({}) if schema else ()
            return
        for keyword in ("$ref", "anyOf", "oneOf", "enum"):
            if keyword in schema:
                rest = {key: each for key, each in schema.items() if key != keyword}
                for choice in self._choices(keyword, schema[keyword]):
                    yield from self._branches(choice and rest | choice)
                return
        if "const" in schema:
            is_text = isinstance(schema["const"], str)
            yield {"const": schema["const"], "type": "string" if is_text else _TYPES}
            return
        types = schema.get("type", _TYPES)
        yield from ({**schema, "type": x} for x in ([types] if isinstance(types, str) else types))

    def _choices(self, keyword: str, value: Any) -> list[Any]:
        if keyword == "enum":
            return [{"const": each} for each in value]
        if keyword != "$ref":
            return [{} if each is True else each for each in value]
        if not value.startswith("#"):
            raise ValueError(f"the reference {value} is not within the schema")
        target: Any = self._root
        for part in value.split("/")[1:]:
            target = target[part.replace("~1", "/").replace("~0", "~")]
        return [target]

    def _check(self, schema: Schema) -> None:
        if (found := _JSON_ONLY & schema.keys()) and not self._settings.get("lenient"):
            raise ValueError(f"{min(found)} cannot be enforced in the style {self._name}")
