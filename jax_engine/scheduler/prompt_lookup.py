from array import array
from dataclasses import dataclass
from typing import Any, Self

_TOKEN_BYTES = array("i").itemsize


@dataclass(frozen=True)
class PromptLookup:
    """N-gram drafts: a sequence may go on as it did when its last tokens first appeared."""

    most_drafts: int
    shortest_match: int
    longest_match: int

    @classmethod
    def of(cls, config: dict[str, Any]) -> Self:
        keys = "num_speculative_tokens", "prompt_lookup_min", "prompt_lookup_max"
        return cls(*(config[key] for key in keys))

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
