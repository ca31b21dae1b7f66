"""The queue of requests that wait to be admitted."""

import bisect
import itertools
import operator
from collections.abc import Iterator

from jax_engine.scheduler.sequence import Sequence

_rank = operator.attrgetter("rank")


class WaitingQueue:
    """By priority, and then in rounds, which take one request from each call."""

    def __init__(self) -> None:
        self._seqs: list[Sequence] = []
        self._round = 0  # The latest from which one was admitted.
        self._arrivals = itertools.count()

    def __len__(self) -> int:
        return len(self._seqs)

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._seqs)

    def add(self, seq: Sequence) -> None:
        own_round = self._round + 1 + seq.place_in_call
        seq.rank = seq.priority, own_round, next(self._arrivals)
        self.put_back(seq)

    def put_back(self, seq: Sequence) -> None:
        """A preempted request keeps its rank, which is ahead of those that came after it."""
        bisect.insort(self._seqs, seq, key=_rank)

    def admit(self, seq: Sequence) -> None:
        self._round = max(self._round, seq.rank[1])
        self.discard(seq)

    def discard(self, seq: Sequence) -> None:
        index = bisect.bisect_left(self._seqs, seq.rank, key=_rank)
        if self._seqs[index : index + 1] == [seq]:
            del self._seqs[index]
