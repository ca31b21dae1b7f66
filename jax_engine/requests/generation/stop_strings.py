"""Finds stop strings in text that comes in pieces. A long list costs little more than a short."""

import bisect
import functools
from collections.abc import Sequence
from typing import NamedTuple


class _Table(NamedTuple):
    """The stop strings, indexed for searching."""

    ordered: list[str]
    members: frozenset[str]
    lengths: list[int]  # Shortest first.


class StopStrings:
    """Holds back the end of the text for as long as it could be the start of a stop string."""

    def __init__(self, stops: Sequence[str], *, keep_stop: bool) -> None:
        self._table = _table_of(tuple(stops))
        self._keep_stop = keep_stop
        self._held = ""

    def push(self, piece: str, *, may_stop: bool) -> tuple[str, str | None]:
        """Returns the text that is now final, and the stop string if one ended in this piece."""
        if not self._table.members:
            return piece, None
        text, (_, members, lengths) = self._held + piece, self._table
        # The first to end, so that the cut is the same however the text was tokenized.
        for end in range(len(self._held) + 1, len(text) + 1) if may_stop else ():
            for length in reversed(lengths[: bisect.bisect(lengths, end)]):
                if (stop := text[end - length : end]) in members:
                    self._held = ""
                    return text[: end if self._keep_stop else end - length], stop
        safe = next((i for i in range(len(text)) if self._begins_a_stop(text[i:])), len(text))
        self._held = text[safe:]
        return text[:safe], None

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _begins_a_stop(self, text: str) -> bool:
        stops = self._table.ordered
        after = bisect.bisect(stops, text)
        return after < len(stops) and stops[after].startswith(text)


@functools.lru_cache(maxsize=8)  # A request's samples share it.
def _table_of(stops: tuple[str, ...]) -> _Table:
    return _Table(sorted(stops), frozenset(stops), sorted(set(map(len, stops))))
