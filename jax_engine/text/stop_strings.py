"""Finds stop strings in text that comes in pieces."""

from collections.abc import Sequence


class StopStrings:
    """Holds back the end of the text for as long as it could be the start of a stop string."""

    def __init__(self, stops: Sequence[str], *, keep_stop: bool) -> None:
        self._stops = stops
        self._keep_stop = keep_stop
        self._held = ""

    def push(self, piece: str, *, may_stop: bool) -> tuple[str, str | None]:
        """Returns the text that is now final, and the stop string if one ended in this piece."""
        if not self._stops:
            return piece, None
        text = self._held + piece
        matches = [
            (start + len(stop), start, stop)
            for stop in (self._stops if may_stop else ())
            if (start := text.find(stop, max(0, len(self._held) - len(stop) + 1))) >= 0
        ]
        if matches:
            end, start, stop = min(matches)  # The first to end, so that the cut is the same
            self._held = ""  # however the text was tokenized.
            return text[: end if self._keep_stop else start], stop
        safe = min(_partial_match(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe], None

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def _partial_match(text: str, stop: str) -> int:
    """Where the longest end of `text` that begins `stop` starts, or the length of `text`."""
    start = max(0, len(text) - len(stop) + 1)
    while (start := text.find(stop[0], start)) >= 0:
        if stop.startswith(text[start:]):
            return start
        start += 1
    return len(text)
