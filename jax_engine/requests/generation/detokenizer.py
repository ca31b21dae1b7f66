"""Turns tokens into text as they come, at a constant cost for each."""

import codecs
from collections.abc import Sequence

from jax_engine.requests.vocabulary import Vocabulary

_LONGEST_PARTIAL_CHARACTER = 3


class Detokenizer:
    """An incremental detokenizer, which holds back an incomplete UTF-8 character."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        prompt: Sequence[int],
        *,
        skip_special: bool,
        space_special: bool,
    ) -> None:
        self._vocabulary = vocabulary
        self._skipped = vocabulary.special if skip_special else ()
        self._space_special = space_special
        self._partial = b""
        self._previous = next((token for token in prompt if token not in self._skipped), None)
        for token in prompt[-_LONGEST_PARTIAL_CHARACTER:]:
            self.push(token)

    def push(self, token: int) -> str:
        if token in self._skipped:
            return ""
        previous, self._previous = self._previous, token
        added = self._vocabulary.added
        if not self._space_special and token in added and previous in added:
            data = self._partial + added[token].encode()
        else:
            data = self._partial + self._vocabulary.piece(token, starts_text=previous is None)
        # An incremental decoder does the same, for one more Python call on every token.
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._partial = data[used:]
        return text

    def push_many(self, tokens: list[int]) -> str:
        vocabulary = self._vocabulary
        has_marks = not (
            vocabulary.special.isdisjoint(tokens) and vocabulary.added.keys().isdisjoint(tokens)
        )
        if has_marks or self._previous is None:
            return "".join(map(self.push, tokens))
        data, self._previous = (
            self._partial + b"".join(map(vocabulary.inner_piece, tokens)),
            tokens[-1],
        )
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._partial = data[used:]
        return text

    def flush(self) -> str:
        """U+FFFD, if the text ends inside a character."""
        partial, self._partial = self._partial, b""
        return partial.decode(errors="replace")
