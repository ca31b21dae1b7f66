"""Builds grammars in llguidance's dialect of Lark."""

import functools
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

ANY_TEXT = r"/(.|\n)*/"
NOTHING = '""'
# Allows any usual indentation, but keeps a model from generating endless white space.
JSON_WHITESPACE = r"[ \t]?|(\r?\n){1,2}[ \t]{0,32}"


class Lark:
    """Collects a grammar's rules. Its methods return expressions."""

    def __init__(self, special_tokens: Mapping[str, int]) -> None:
        self._special_tokens = special_tokens  # No text matches these, so they go by their ids.
        self._rules: dict[str, str] = {}

    def grammar(self, start: str) -> str:
        return "\n".join(
            f"{name}: {body}" for name, body in {"start": start, **self._rules}.items()
        )

    def rule(self, body: str = NOTHING, name: str | None = None) -> str:
        """With the `name` of an earlier rule, it replaces that one's body."""
        name = name or f"rule_{len(self._rules)}"
        self._rules[name] = body
        return name

    def one_of(self, choices: Iterable[str]) -> str:
        if not (body := " | ".join(choices)):
            raise ValueError("a list of alternatives is empty")
        return self.rule(body)

    def literal(self, text: str) -> str:
        """Word by word, because the lexer cannot go back once it is inside a longer literal."""
        words: list[str] = []
        for piece in self._pieces(text):
            if piece in self._special_tokens:
                words.append(f"<[{self._special_tokens[piece]}]>")
            else:
                words += map(_quoted, re.findall(r"\s|\S+", piece))
        return " ".join(words) or NOTHING

    def text_until(self, end: str, pattern: str = ANY_TEXT) -> str:
        """Text that matches `pattern`, and then the first `end`."""
        plain, *rest = self._pieces(end)
        self._rules[name := f"TEXT_{len(self._rules)}"] = f"({pattern}) {_quoted(plain)}"
        if rest or not end:
            return f"{name} {self.literal(''.join(rest))}"
        self._rules[f"{name.lower()}[lazy]"] = name
        return name.lower()

    def json(self, schema: Any) -> str:
        """Each schema is a document of its own, so its references resolve."""
        if isinstance(schema, bool):
            schema = {} if schema else {"enum": []}
        settings = {"whitespace_pattern": JSON_WHITESPACE, **schema.get("x-guidance", {})}
        return self.rule("%json " + json.dumps({**schema, "x-guidance": settings}))

    def _pieces(self, text: str) -> list[str]:
        """Plain text and special tokens, in turn."""
        return _splitter(tuple(self._special_tokens)).split(text)


def text_without(excluded: Iterable[str]) -> str:
    """A pattern for `Lark.text_until`."""
    if not (words := " | ".join(map(_quoted, excluded))):
        return ANY_TEXT
    return f"{ANY_TEXT} & ~({ANY_TEXT} ({words}) {ANY_TEXT})"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


@functools.lru_cache(maxsize=4)
def _splitter(tokens: tuple[str, ...]) -> re.Pattern[str]:
    longest_first = sorted(tokens, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
