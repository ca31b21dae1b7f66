"""Reads the JSON object of one tool call, a character at a time."""

import json
import re
from collections.abc import Collection
from typing import Any

_STRING = r'"(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*"'
_HEAD = re.compile(
    rf'\{{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*({_STRING})\s*,'
    r'\s*"(?:arguments|parameters)"\s*:\s*\{'
)
_ARGUMENT_KEYS = ("arguments", "parameters")
# A JSON escape can spell one, and neither protocol can send it.
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")


class CallObject:
    """An incremental parser of one JSON object, which is a tool call if `name` ends up set.

    If the name comes first, as models write it, the arguments stream. Otherwise they come last.
    """

    def __init__(self, names: Collection[str] | None) -> None:
        self.name: str | None = None
        self.is_over = False
        self.is_in_string = False
        self._names = names  # None takes any.
        self._text: list[str] = []
        self._depth = 0
        self._is_escaped = self._is_in_arguments = self._head_was_tried = False

    @property
    def text(self) -> str:
        return "".join(self._text)

    def push(self, character: str) -> str:
        """Returns what it adds to the arguments."""
        self._text.append(character)
        added = character if self._is_in_arguments else ""
        if self.is_in_string:
            self.is_in_string = self._is_escaped or character != '"'
            self._is_escaped = not self._is_escaped and character == "\\"
        elif character == '"':
            self.is_in_string = True
        elif character in "{[":
            self._depth += 1
            if self._depth == 2 and not self._head_was_tried:
                return self._try_head()
        elif character in "}]":
            self._depth -= 1
            self._is_in_arguments &= self._depth > 1
            self.is_over = self._depth == 0
            if self.is_over and self.name is None:
                return self._judge_whole()
        return added

    def _try_head(self) -> str:
        self._head_was_tried = True
        if (head := _HEAD.fullmatch(self.text)) and self._is_known(name := json.loads(head[1])):
            self.name, self._is_in_arguments = name, True
            return "{"
        return ""

    def _judge_whole(self) -> str:
        try:
            call = json.loads(self.text)
        except (ValueError, RecursionError):
            return ""
        arguments: Any = next((call[key] for key in _ARGUMENT_KEYS if key in call), {})
        is_call = call.keys() <= {"name", "type", "id", *_ARGUMENT_KEYS}
        if not (is_call and self._is_known(call.get("name"))):
            return ""
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments or {}, ensure_ascii=False)
        if _LONE_SURROGATE.search(arguments):
            return ""
        self.name = call["name"]
        return arguments

    def _is_known(self, name: object) -> bool:
        if not isinstance(name, str) or not name or _LONE_SURROGATE.search(name):
            return False
        return self._names is None or name in self._names
