"""Where each token of a completion starts in its text, in characters."""

import codecs
from collections.abc import Callable, Collection, Sequence


class TextOffsets:
    """Computes one choice's `text_offset`. A token with no text starts where the next does."""

    def __init__(self, bytes_of: Callable[[int], bytes], special: Collection[int]) -> None:
        self._bytes_of, self._special = bytes_of, special
        self._characters = 0
        self._partial = b""  # Of a character.

    def of_prompt(self, tokens: Sequence[int], text: str) -> list[int]:
        """The tokenizer may have added special tokens to `text`, and spaces before its words."""
        data, start, offsets = text.encode(), 0, []
        for token in tokens:
            piece = self._bytes_of(token)
            if not data.startswith(piece, start):
                piece = b"" if token in self._special else piece.removeprefix(b" ")
            offsets.append(min(self._add(data[start : start + len(piece)]), len(text)))
            start += len(piece)
        self._characters, self._partial = len(text), b""
        return offsets

    def of_output(self, tokens: Sequence[int], *, skips_special: bool) -> list[int]:
        skipped = self._special if skips_special else ()
        return [self._add(b"" if token in skipped else self._bytes_of(token)) for token in tokens]

    def _add(self, piece: bytes) -> int:
        if self._partial and piece and not 0x80 <= piece[0] < 0xC0:  # It will never be completed.
            self._characters += len(self._partial.decode(errors="replace"))
            self._partial = b""
        start, data = self._characters, self._partial + piece
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._characters, self._partial = start + len(text), data[used:]
        return start
