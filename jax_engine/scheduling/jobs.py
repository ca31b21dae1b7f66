"""What the engine asks of a caller's request, which generates or pools."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol, TypeVar

from jax_engine import checks
from jax_engine.scheduling.request import Request
from jax_engine.scheduling.runner_interface import StepResult, TokenMask

Output_co = TypeVar("Output_co", covariant=True)
# A step waits this long for its masks. A sequence whose mask is late sits out steps.
MASK_SECONDS = 0.01


class PendingMask(NamedTuple):
    """A mask that another thread is computing."""

    done: Future[None]
    is_slow: bool  # The last one was, so no step waits for this one.


class Part(Protocol):
    """One of a job's sequences."""

    request: Request
    finish_reason: str | None

    def pending_mask(self) -> PendingMask | None: ...

    def mask(self) -> TokenMask | None: ...

    def fail(self, cause: str) -> None: ...

    def abort(self) -> None: ...


class Job(Protocol[Output_co]):
    request_id: str

    @property
    def completions(self) -> Sequence[Part]: ...

    def receive(self, part: Any, result: StepResult, row: int | None, scored: range, /) -> None:
        """Takes the `row` of a chunk that samples, and the chunk's `scored` rows, from `result`."""

    def take_output(self, parts: Iterable[Any], /, *, finished: bool) -> Output_co:
        """What the given parts have added since their last output."""


def set_priority(job: Job[Any], priority: object) -> None:
    checked = checks.integer()("priority", priority)
    for part in job.completions:
        part.request.priority = checked
