"""What the scheduler knows of a drafter: which drafts a chunk can have."""

from abc import ABC, abstractmethod
from array import array
from dataclasses import dataclass

from jax_engine.scheduler.sequence import Chunk, unread_drafts

_TOKEN_BYTES = array("i").itemsize


@dataclass(frozen=True)
class Proposer(ABC):
    """The host's side of a drafter."""

    @abstractmethod
    def propose(self, chunk: Chunk, count: int) -> tuple[int, ...]:
        """Up to `count` guesses for the positions from `chunk.end` on."""


@dataclass(frozen=True)
class DeviceProposer(Proposer):
    """A model drafts at the start of the step, and its drafts stay on the device."""

    def propose(self, chunk: Chunk, count: int) -> tuple[int, ...]:
        # A head goes on from the step before. A draft model would delay the first token.
        return unread_drafts(count) if chunk.end > chunk.seq.num_prompt_tokens else ()


@dataclass(frozen=True)
class PromptLookup(Proposer):
    """N-gram drafts: a sequence may go on as it did when its last tokens first appeared."""

    shortest_match: int
    longest_match: int

    def propose(self, chunk: Chunk, count: int) -> tuple[int, ...]:
        tokens = chunk.seq.tokens
        if (start := self.continuation(tokens)) is None:
            return ()
        start += chunk.end - len(tokens)  # A token in flight is taken to have matched.
        return tuple(tokens[start : start + count])

    def continuation(self, tokens: "array[int]") -> int | None:
        """Where in `tokens` the longest match goes on."""
        history, found, start = tokens.tobytes(), None, 0
        for length in range(self.shortest_match, min(self.longest_match + 1, len(tokens))):
            ending = history[-length * _TOKEN_BYTES :]
            start = history.find(ending, max(0, start - _TOKEN_BYTES), -_TOKEN_BYTES)
            while start > 0 and start % _TOKEN_BYTES:  # It straddles tokens.
                start = history.find(ending, start + 1, -_TOKEN_BYTES)
            if start < 0:
                break
            found = start // _TOKEN_BYTES + length
        return found
