"""What the engine asks of a caller's request, which generates or pools."""

from collections.abc import Collection, Iterable
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol, TypeVar

from jax_engine.scheduler.runner_interface import StepResult, TokenMask
from jax_engine.scheduler.sequence import Sequence
from jax_engine.utils import checks

Output_co = TypeVar("Output_co", covariant=True)
# A step waits this long for its masks. A sequence whose mask is late skips steps.
MASK_SECONDS = 0.01


class PendingMask(NamedTuple):
    """A mask that another thread is computing."""

    done: Future[None]
    is_slow: bool  # The previous mask was slow, so no step waits for this one.


class MaskSource(Protocol):
    """What limits the tokens that a sequence may draw next."""

    def pending_mask(self, drafts: tuple[int, ...]) -> PendingMask | None: ...

    def masks(self, seq: Sequence, drafts: tuple[int, ...]) -> list[TokenMask | None]:
        """For the next token and for those after each draft. It may end at one that allows none."""


class SequenceOutput(Protocol):
    """The output of one of a request's sequences, as it grows."""

    seq: Sequence
    finish_reason: str | None

    @property
    def constraints(self) -> MaskSource | None: ...

    def fail(self, cause: str) -> None: ...

    def abort(self) -> None: ...


class Request(Protocol[Output_co]):
    """One prompt, with a sequence for each of its samples."""

    request_id: str

    @property
    def completions(self) -> Collection[SequenceOutput]: ...

    def receive(self, completion: Any, result: StepResult, rows: range, scored: range, /) -> None:
        """Takes the `rows` of a chunk that samples, and its `scored` rows, from `result`."""

    def take_output(self, completions: Iterable[Any], /, *, finished: bool) -> Output_co:
        """What the given completions have added since their last output."""


def set_priority(request: Request[Any], priority: object) -> None:
    checked = checks.integer()("priority", priority)
    for completion in request.completions:
        completion.seq.priority = checked
