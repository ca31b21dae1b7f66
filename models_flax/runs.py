"""Folds a model's layers into a few loops, so that compile time does not grow with depth."""

import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple


class Run(NamedTuple):
    """One loop over a repeated pattern of layers. Each part of the pattern is one stack."""

    repeats: int
    stacks: tuple[tuple[int, ...], ...]  # The layers' numbers, through all the repeats.


def find_runs(kinds: Sequence[Hashable]) -> list[Run]:
    """`kinds` has equal values for layers that can share a loop body."""
    stretches = [
        list(group) for _, group in itertools.groupby(range(len(kinds)), kinds.__getitem__)
    ]
    keys = [(kinds[stretch[0]], len(stretch)) for stretch in stretches]

    def repeats_of(start: int, period: int) -> int:
        count, pattern = 1, keys[start : start + period]
        while keys[start + count * period :][:period] == pattern:
            count += 1
        return count

    runs, start = [], 0
    while start < len(keys):
        periods = range(1, len(keys) - start + 1)
        period = max(periods, key=lambda period: (repeats_of(start, period) - 1) * period)
        repeats = repeats_of(start, period)
        own = stretches[start : start + repeats * period]
        stacks = tuple(tuple(itertools.chain(*own[place::period])) for place in range(period))
        runs.append(Run(repeats, stacks))
        start += repeats * period
    return runs
