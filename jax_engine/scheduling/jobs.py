"""What the engine asks of a caller's request, which generates or pools."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol, TypeVar

from jax_engine.scheduling.request import Request
from jax_engine.scheduling.runner_interface import StepResult, TokenMask

Output_co = TypeVar("Output_co", covariant=True)


class Part(Protocol):
    """One of a job's sequences."""

    request: Request
    finish_reason: str | None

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
