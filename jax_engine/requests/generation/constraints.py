"""The rules that depend on the output so far, and so are worked out on the host at each step."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from jax_engine.errors import InvalidInputError
from jax_engine.requests.generation.thinking import ThinkingBudget
from jax_engine.requests.grammar.matcher import GrammarMatcher
from jax_engine.requests.interface import PendingMask
from jax_engine.scheduler.runner_interface import TokenMask
from jax_engine.scheduler.sequence import Sequence

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# By the length of a prefix: the tokens that would complete a bad word after each such prefix.
BadWords = dict[int, dict[tuple[int, ...], list[int]]]


@dataclass(kw_only=True)
class Constraints:
    """One sample's token mask: `min_tokens`, `bad_words`, its grammar and its thinking budget."""

    min_tokens: int
    ending_ids: list[int]
    bad_words: BadWords
    vocab_size: int
    matcher: GrammarMatcher | None = None
    thinking: ThinkingBudget | None = None

    def advance(self, token: int) -> None:
        if self.matcher is not None:
            self.matcher.advance(token)
        if self.thinking is not None:
            self.thinking = self.thinking.after(token)

    def pending_mask(self, drafts: tuple[int, ...]) -> PendingMask | None:
        return None if self.matcher is None else self.matcher.pending_mask(drafts)

    def masks(self, seq: Sequence, drafts: tuple[int, ...]) -> list[TokenMask | None]:
        grammar = [b""] * (1 + len(drafts)) if self.matcher is None else self.matcher.masks(drafts)
        count, thinking = len(seq.tokens) - seq.num_prompt_tokens, self.thinking
        recent = tuple(seq.tokens[len(seq.tokens) - min(count, max(self.bad_words, default=0)) :])
        masks = []
        for depth, allowed in enumerate(grammar):
            if depth and thinking is not None:
                thinking = thinking.after(drafts[depth - 1])
            banned = self._banned(count + depth, recent + drafts[:depth])
            forced = None if thinking is None else thinking.forced
            # A grammar may first need the rest of a character.
            if forced is not None and (not allowed or allowed[forced // 8] >> forced % 8 & 1):
                allowed = self._bitmask(1 << forced)
            masks.append(TokenMask(allowed or None, banned) if banned or allowed else None)
        if len(masks) <= len(drafts):
            masks.append(TokenMask(self._bitmask(0), []))
        return masks

    def _banned(self, count: int, recent: tuple[int, ...]) -> list[int]:
        """After an output of `count` tokens, which ends with `recent`."""
        banned = list(self.ending_ids) if count < self.min_tokens else []
        for length, endings in self.bad_words.items():
            if length <= count:
                banned += endings.get(recent[len(recent) - length :], ())
        return banned

    def _bitmask(self, bits: int) -> bytes:
        return bits.to_bytes(4 * -(-self.vocab_size // 32), "little")


def tokenize_bad_words(words: Iterable[str], tokenizer: "PreTrainedTokenizerBase") -> BadWords:
    """A word is tokenized differently after a space, so both spellings are ruled out."""

    def encode(text: str) -> tuple[int, ...]:
        return tuple(tokenizer.encode(text, add_special_tokens=False))

    table: BadWords = {}
    for word in words:
        bare = word.lstrip() or word
        spellings = {encode(bare), encode(" " + bare)}
        # SentencePiece puts a space before a text, so there the bare word needs a line before it.
        line, both = encode("\n"), encode("\n" + bare)
        if both[: len(line)] == line:
            spellings.add(both[len(line) :])
        if not any(spellings):
            raise InvalidInputError(f"bad_words has {word!r}, which makes no token")
        for *prefix, last in filter(None, spellings):
            table.setdefault(len(prefix), {}).setdefault(tuple(prefix), []).append(last)
    return table
