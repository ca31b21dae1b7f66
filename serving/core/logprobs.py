"""Reads the engine's log-probabilities."""

from jax_engine import Logprob

Entry = dict[int, Logprob]


def likeliest(entry: Entry, count: int) -> list[tuple[int, Logprob]]:
    """An entry also holds the chosen token, wherever it ranks. A count of -1 takes them all."""
    ranked = sorted(entry.items(), key=lambda item: item[1].rank)
    return ranked if count < 0 else ranked[:count]


def for_json(logprob: float) -> float:
    """JSON has no infinity."""
    return max(logprob, -9999.0)
