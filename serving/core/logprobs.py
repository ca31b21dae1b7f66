"""Reads the engine's log-probabilities."""

from jax_engine import Logprob

PositionLogprobs = dict[int, Logprob]  # At one position, by token id.


def likeliest(entry: PositionLogprobs, count: int) -> list[tuple[int, Logprob]]:
    """The top `count`, or all for -1. The input also has the chosen token, whatever its rank."""
    ranked = sorted(entry.items(), key=lambda item: item[1].rank)
    return ranked if count < 0 else ranked[:count]


def for_json(logprob: float) -> float:
    """JSON has no infinity."""
    return max(logprob, -9999.0)
