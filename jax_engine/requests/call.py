"""The requests of one call, and what is new in them."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from jax_engine.requests.interface import Request, SequenceOutput


class Progress(NamedTuple):
    """The outputs and the number of tokens since the last `Call.collect`."""

    outputs: list[Any]
    new_tokens: int


class Call:
    """The requests of one API call. It collects their outputs between steps."""

    def __init__(self, requests: Iterable[Request[Any]], *, stream: bool) -> None:
        # Each has the number of its unfinished samples.
        self.open_requests = {request: len(request.completions) for request in requests}
        self._lengths: dict[SequenceOutput, int] = {}  # When each was last recorded.
        completions = (each for request in self.open_requests for each in request.completions)
        for place, completion in enumerate(completions):
            completion.seq.place_in_call = place
            self._lengths[completion] = len(completion.seq.tokens)
            if stream:
                completion.seq.ending_ids = None
        self._stream = stream
        self._changed: dict[Request[Any], dict[SequenceOutput, None]] = {}
        self._new_tokens = 0

    @property
    def has_updates(self) -> bool:
        return self._new_tokens > 0

    def record(self, request: Request[Any], completion: SequenceOutput) -> None:
        length = len(completion.seq.tokens)
        self._new_tokens += length - self._lengths[completion] or 1
        self._lengths[completion] = length
        if completion.finish_reason is not None:
            self.open_requests[request] -= 1
        if self._stream or not self.open_requests[request]:
            self._changed.setdefault(request, {})[completion] = None

    def collect(self) -> Progress:
        """The deltas if it streams, or else the requests that have finished."""
        progress = Progress([], self._new_tokens)
        for request, changed in self._changed.items():
            if finished := not self.open_requests[request]:
                del self.open_requests[request]
            shown = changed if self._stream else request.completions
            progress.outputs.append(request.take_output(shown, finished=finished))
        self._changed, self._new_tokens = {}, 0
        return progress
