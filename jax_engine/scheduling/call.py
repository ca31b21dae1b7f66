"""The jobs of one call, and what is new in them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jax_engine.scheduling.jobs import Job, Part


class Progress(NamedTuple):
    outputs: list[Any]
    new_tokens: int


class Call:
    def __init__(self, jobs: Sequence[Job[Any]], *, stream: bool) -> None:
        self.open_jobs = {job: len(job.completions) for job in jobs}  # With their open samples.
        for place, part in enumerate(part for job in jobs for part in job.completions):
            part.request.place_in_call = place
        self._stream = stream
        self._changed: dict[Job[Any], dict[Part, None]] = {}
        self._new_tokens = 0

    @property
    def has_news(self) -> bool:
        return self._new_tokens > 0

    def hear(self, job: Job[Any], completion: Part) -> None:
        self._new_tokens += 1
        if completion.finish_reason is not None:
            self.open_jobs[job] -= 1
        if self._stream or not self.open_jobs[job]:
            self._changed.setdefault(job, {})[completion] = None

    def collect(self) -> Progress:
        """The new parts if it streams, or else the jobs that have finished."""
        progress = Progress([], self._new_tokens)
        for job, changed in self._changed.items():
            if finished := not self.open_jobs[job]:
                del self.open_jobs[job]
            shown = changed if self._stream else job.completions
            progress.outputs.append(job.take_output(shown, finished=finished))
        self._changed, self._new_tokens = {}, 0
        return progress
