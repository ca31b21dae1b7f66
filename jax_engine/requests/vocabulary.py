"""The bytes that each token adds to a text."""

import functools
import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_REPLACEMENT = "\ufffd"
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level BPE spells a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = sorted(set(range(256)) - set(_PRINTABLE))
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(_OTHERS)
}


class Vocabulary:
    """The bytes of each token, looked up on first use and cached."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        self.added = {index: token.content for index, token in added.items()}
        self.special = {index for index, token in added.items() if token.special}
        self.special.update(tokenizer.all_special_ids)
        self.inner_piece = functools.cache(lambda token: self._find_piece(self._anchor, token))
        self._first_piece = functools.cache(functools.partial(self._find_piece, []))

    def piece(self, token: int, *, starts_text: bool = False) -> bytes:
        """At the start of a text, SentencePiece-style tokenizers drop a word's leading space."""
        return self._first_piece(token) if starts_text else self.inner_piece(token)

    def text_of(self, token: int, *, starts_text: bool = False) -> str:
        return self.piece(token, starts_text=starts_text).decode(errors="replace")

    @functools.cached_property
    def _anchor(self) -> list[int]:
        return self._tokenizer.encode("a", add_special_tokens=False)

    def _find_piece(self, before: list[int], token: int) -> bytes:
        spelling = self._tokenizer.convert_ids_to_tokens(token)
        if not isinstance(spelling, str):  # Models pad their vocabulary past the tokenizer's.
            return b""
        text = self._decode([*before, token])[len(self._decode(before)) :]
        if _REPLACEMENT in text and _REPLACEMENT not in spelling:  # Part of a character.
            if match := _BYTE_TOKEN.fullmatch(spelling):
                return bytes.fromhex(match[1])
            if set(spelling) <= _BYTE_OF.keys():
                return bytes(_BYTE_OF[character] for character in spelling)
        return text.encode()

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False))
