"""Shortens a long text before it is tokenized, so that the cost follows what is kept."""

import re
from collections.abc import Callable

from jax_engine.errors import PromptTooLongError

_USUAL_CHARACTERS = 8  # For each token; more than most texts have.
_MOST_CHARACTERS = 256
# A cut changes the tokens near it, so this many more are made, and dropped.
_SPARE_TOKENS = 512
_WORD_START = re.compile(r"(?<=\S) (?=\S)")


def is_long(text: str, tokens: int) -> bool:
    return len(text) > 2 * _USUAL_CHARACTERS * (tokens + _SPARE_TOKENS)


def clip(text: str, tokens: int, count: Callable[[str], int], *, keep_end: bool) -> str:
    """An end of `text` whose outer `tokens` are those of the whole. `count` tokenizes a text."""
    if not is_long(text, tokens):
        return text
    wanted = tokens + _SPARE_TOKENS
    size = _USUAL_CHARACTERS * wanted
    while 2 * size < len(text):
        part = text[-size:] if keep_end else text[:size]
        # Digits are grouped from a word's start, so a cut in a word would change all of it.
        if keep_end and (start := _WORD_START.search(part, 0, size // 2)):
            part = part[start.start() :]
        if count(part) >= wanted:
            return part
        if size > _MOST_CHARACTERS * wanted:
            raise PromptTooLongError(
                f"the prompt has {len(text)} characters, and {size} of them make too few tokens "
                "for it to be truncated"
            )
        size *= 2
    return text
