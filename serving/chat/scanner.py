"""Reads text that is still arriving.

A parser is a generator that yields whenever it needs more text. So it reads like one for a whole
text, and its result cannot depend on how the text was chunked.
"""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Write = Callable[[str], object]

_SPACE = re.compile(r"\s*")


class Scanner:
    """The text so far, and a parser's position in it. The parser may go back."""

    def __init__(self) -> None:
        self.position = 0
        self._text, self._is_final = "", False

    def feed(self, text: str, *, final: bool) -> None:
        self._text, self._is_final = self._text + text, final

    def since(self, start: int) -> str:
        return self._text[start : self.position]

    def until(self, *markers: str, write: Write = len) -> Reading[str]:
        """Passes on the text before the first marker, and stops there. Returns it, or ""."""
        while True:
            found = _search(markers, or_cut=not self._is_final)(self._text, self.position)
            start, self.position = self.position, found.start() if found else len(self._text)
            if self.position > start:
                write(self.since(start))
            if found and found[0] in markers:
                return found[0]
            if self._is_final:
                return ""
            yield

    def text_until(self, *markers: str) -> Reading[str]:
        start = self.position
        yield from self.until(*markers)
        return self.since(start)

    def take(self, text: str, *, or_cut: bool = False) -> Reading[bool]:
        """Takes `text` if it comes next, or with `or_cut` the part of it that the output has."""
        while (ahead := self._text[self.position : self.position + len(text)]) != text:
            if not text.startswith(ahead) or (self._is_final and not (or_cut and ahead)):
                return False
            if self._is_final:
                break
            yield
        self.position += len(ahead)
        return True

    def take_word(self, word: str, *, or_cut: bool = False) -> Reading[bool]:
        """Like `take`, with any white space before it."""
        start = self.position
        yield from self.skip_space()
        if not (found := (yield from self.take(word, or_cut=or_cut))):
            self.position = start
        return found

    def sees(self, *words: str) -> Reading[bool]:
        """Whether one of them is the next word."""
        start = self.position
        for word in words:
            if (yield from self.take_word(word)):
                self.position = start
                return True
        return False

    def take_character(self) -> Reading[str]:
        while self.position == len(self._text) and not self._is_final:
            yield
        character = self._text[self.position : self.position + 1]
        self.position += len(character)
        return character

    def skip_space(self) -> Reading[None]:
        while space := _SPACE.match(self._text, self.position):
            self.position = space.end()
            if self.position < len(self._text) or self._is_final:
                return
            yield


@functools.lru_cache(maxsize=256)
def _search(markers: tuple[str, ...], *, or_cut: bool) -> Callable[..., re.Match[str] | None]:
    """With `or_cut` it also finds the start of a marker at the text's end."""
    cut = [rf"{re.escape(x[:end])}\Z" for x in markers for end in range(1, len(x)) if or_cut]
    return re.compile("|".join([*map(re.escape, markers), *cut]) or "(?!)").search
