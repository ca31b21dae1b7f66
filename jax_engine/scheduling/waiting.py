"""The queue of requests that wait to be admitted."""

import bisect
import itertools
import operator
from collections.abc import Iterator

from jax_engine.scheduling.request import Request

_rank = operator.attrgetter("rank")


class WaitingQueue:
    """By priority, and then in rounds, which take one request from each call."""

    def __init__(self) -> None:
        self._requests: list[Request] = []
        self._round = 0  # The latest from which one was admitted.
        self._arrivals = itertools.count()

    def __len__(self) -> int:
        return len(self._requests)

    def __iter__(self) -> Iterator[Request]:
        return iter(self._requests)

    def add(self, request: Request) -> None:
        own_round = self._round + 1 + request.place_in_call
        request.rank = request.priority, own_round, next(self._arrivals)
        self.put_back(request)

    def put_back(self, request: Request) -> None:
        """A preempted request keeps its rank, which is ahead of those that came after it."""
        bisect.insort(self._requests, request, key=_rank)

    def admit(self, request: Request) -> None:
        self._round = max(self._round, request.rank[1])
        self.discard(request)

    def discard(self, request: Request) -> None:
        index = bisect.bisect_left(self._requests, request.rank, key=_rank)
        if self._requests[index : index + 1] == [request]:
            del self._requests[index]
