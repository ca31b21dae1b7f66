"""A reply's reasoning, content and tool calls, in the order in which the model wrote them."""

import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

Kind = Literal["reasoning", "content", "call"]


@dataclass(frozen=True)
class ToolCall:
    """What is known of a call before its arguments."""

    index: int
    id: str
    name: str


@dataclass(slots=True)
class Part:
    """A piece of a reply. A call's text is its arguments, in JSON."""

    kind: Kind
    text: str
    call: ToolCall | None = None
    is_first: bool = False  # Of its call.


class PartWriter:
    """Collects what a parser finds. It drops the white space around calls."""

    def __init__(self, tools: Mapping[str, dict[str, Any]] | None, *, parallel: bool) -> None:
        self.tools = tools  # Their schemas, by name. None if no calls are looked for.
        self.num_calls = 0
        self._parallel = parallel
        self._parts: list[Part] = []
        self._space: list[str] = []
        self._call: ToolCall | None = None  # The latest, until content follows it.

    def take(self, *, final: bool) -> list[Part]:
        if final and self._call is None:
            self._add("content", "".join(self._space))
        parts, self._parts = self._parts, []
        return parts

    def reasoning(self, text: str) -> None:
        self._add("reasoning", text)

    def content(self, text: str) -> None:
        shown = text if self.tools is None else text.rstrip()
        if shown:
            self._add("content", "".join([*self._space, shown]))
            self._space, self._call = [], None
        self._space.append(text[len(shown) :])

    def start_call(self, name: str) -> None:
        self._space, self._call = [], ToolCall(self.num_calls, f"call_{uuid.uuid4().hex}", name)
        self.num_calls += 1
        if self._parallel or self.num_calls == 1:
            self._parts.append(Part("call", "", self._call, is_first=True))

    def arguments(self, text: str) -> None:
        if self._parallel or self.num_calls == 1:
            self._add("call", text, self._call)

    def _add(self, kind: Kind, text: str, call: ToolCall | None = None) -> None:
        if self._parts and self._parts[-1].kind == kind:
            self._parts[-1].text += text
        elif text:
            self._parts.append(Part(kind, text, call))
