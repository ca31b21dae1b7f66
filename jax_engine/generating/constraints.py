"""The rules that depend on the output so far, and so are worked out on the host at each step."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from jax_engine.errors import InvalidInputError
from jax_engine.scheduling.runner_interface import TokenMask
from jax_engine.text.grammar import describe_error

if TYPE_CHECKING:
    from llguidance import LLMatcher
    from transformers import PreTrainedTokenizerBase

# By the length of a prefix: the tokens that would complete a bad word after each such prefix.
BadWords = dict[int, dict[tuple[int, ...], list[int]]]


@dataclass(frozen=True, kw_only=True)
class Constraints:
    """One sample's rules."""

    min_tokens: int
    ending_ids: list[int]
    bad_words: BadWords
    grammar: "LLMatcher | None"

    def fresh_copy(self) -> "Constraints":
        return replace(self, grammar=self.grammar and self.grammar.deep_copy())

    def mask(self, output: Sequence[int]) -> TokenMask | None:
        banned = list(self.ending_ids) if len(output) < self.min_tokens else []
        for length, endings in self.bad_words.items():
            if length <= len(output):
                banned += endings.get(tuple(output[len(output) - length :]), ())
        allowed = None if self.grammar is None else self.grammar.compute_bitmask()
        return TokenMask(allowed, banned) if banned or allowed else None

    def advance(self, token: int) -> str | None:
        """Returns why the grammar cannot go on, if it cannot."""
        if self.grammar is None or self.grammar.consume_token(token):
            return None
        return f"the structured output failed: {describe_error(self.grammar)}"


def tokenize_bad_words(words: Sequence[str], tokenizer: "PreTrainedTokenizerBase") -> BadWords:
    """A word is tokenized differently after a space, so both spellings are ruled out."""
    table: BadWords = {}
    for word in words:
        bare = word.lstrip() or word
        spellings = {
            tuple(tokenizer.encode(text, add_special_tokens=False)) for text in (bare, " " + bare)
        }
        if not any(spellings):
            raise InvalidInputError(f"bad_words has {word!r}, which makes no token")
        for *prefix, last in filter(None, spellings):
            table.setdefault(len(prefix), {}).setdefault(tuple(prefix), []).append(last)
    return table
