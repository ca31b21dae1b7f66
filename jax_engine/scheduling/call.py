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
        self.news: dict[Job[Any], dict[Part, None]] = {}
        self._stream = stream

    def hear(self, job: Job[Any], completion: Part) -> None:
        self.news.setdefault(job, {})[completion] = None

    def collect(self) -> Progress:
        """The new parts if it streams, or else the jobs that have finished."""
        outputs, new_tokens = [], sum(map(len, self.news.values()))
        for job, changed in self.news.items():
            self.open_jobs[job] -= sum(each.finish_reason is not None for each in changed)
            if finished := not self.open_jobs[job]:
                del self.open_jobs[job]
            if self._stream or finished:
                shown = changed if self._stream else job.completions
                outputs.append(job.take_output(shown, finished=finished))
        self.news.clear()
        return Progress(outputs, new_tokens)
