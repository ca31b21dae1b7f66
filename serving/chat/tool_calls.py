"""Finds tool calls in a model's answer, as it is written."""

import uuid
from collections.abc import Collection
from dataclasses import dataclass

from jax_engine.serving.chat.call_object import CallObject


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """A model family's format for tool calls."""

    # With an opener, a call may come anywhere. Without, only before any other text.
    opener: str = ""
    closer: str = ""
    fillers: tuple[str, ...] = ()  # What else may stand around calls, besides white space.
    arguments_key: str


BARE = CallFormat(fillers=("<|python_tag|>", *"[],;"), arguments_key="parameters")
TOOL_CALL_PARSERS = {
    "hermes": CallFormat(opener="<tool_call>", closer="</tool_call>", arguments_key="arguments"),
    "llama3_json": BARE,
}


@dataclass
class CallDelta:
    """A tool call's delta. The first has the id and the name, and the arguments concatenate."""

    index: int
    id: str | None
    name: str | None
    arguments: str = ""


class ToolParser:
    """A streaming tool parser, whose result is the same for any chunking. The rest is content."""

    def __init__(self, style: CallFormat, names: Collection[str], *, parallel: bool) -> None:
        self.calls = 0
        self._style, self._parallel = style, parallel
        # Bare JSON may simply be an answer. In tags, a wrong name is for the client to correct.
        self._names = None if style.opener else names
        self._markers = [each for each in (style.opener, style.closer, *style.fillers) if each]
        self._held = ""  # White space and markers: they are dropped if a call follows.
        self._partial = ""  # Of a marker.
        self._expects_call = not style.opener
        self._follows_call = False
        self._object: CallObject | None = None
        self._content: list[str] = []
        self._pieces: list[CallDelta] = []

    def push(self, text: str, *, final: bool) -> tuple[str, list[CallDelta]]:
        for character in text:
            self._take(character)
        if final:
            if self._object is not None:
                self._end_object(self._object)
            if not self._follows_call:
                self._release(self._partial)
        content, pieces, self._content, self._pieces = self._content, self._pieces, [], []
        return "".join(content), pieces

    def _take(self, character: str) -> None:
        if (call := self._object) is not None:
            if character != "<" or call.is_in_string:
                self._feed(call, character)
                return
            self._end_object(call)  # The model left out a brace.
        if character == "{" and self._expects_call and not self._partial:
            self._object = CallObject(self._names)
            self._feed(self._object, character)
            return

        partial, self._partial = self._partial + character, ""
        if partial.isspace():
            self._held += partial
        elif partial in self._markers:
            self._take_marker(partial)
        elif any(marker.startswith(partial) for marker in self._markers):
            self._partial = partial
        else:
            self._release(partial[0])
            for later in partial[1:]:
                self._take(later)

    def _take_marker(self, marker: str) -> None:
        if marker == self._style.closer and self._follows_call:
            self._held = ""
        elif marker == self._style.opener or self._expects_call:
            self._held += marker
            self._expects_call = True
        else:
            self._release(marker)

    def _feed(self, call: CallObject, character: str) -> None:
        was_named = call.name is not None
        arguments = call.push(character)
        is_new = call.name is not None and not was_named
        self.calls += is_new
        if self._parallel or self.calls == 1:
            if is_new:
                self._pieces.append(
                    CallDelta(self.calls - 1, f"call_{uuid.uuid4().hex}", call.name)
                )
            elif arguments and not self._pieces:
                self._pieces.append(CallDelta(self.calls - 1, None, None))
            if arguments:
                self._pieces[-1].arguments += arguments
        if call.is_over:
            self._end_object(call)

    def _end_object(self, call: CallObject) -> None:
        self._object = None
        if call.name is None:
            self._release(call.text)
        else:
            self._held, self._follows_call = "", True
            self._expects_call = not self._style.opener

    def _release(self, text: str) -> None:
        self._content += [self._held, text]
        self._held, self._expects_call, self._follows_call = "", False, False
