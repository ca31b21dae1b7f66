"""What the engine asks of a device. The tests put a fake behind it."""

from typing import TYPE_CHECKING, Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from jax_engine.scheduler.sequence import Chunk, SchedulerOutput

if TYPE_CHECKING:
    import jax

Array = TypeVar("Array", np.ndarray, "jax.Array")

# In place of a sampled token.
NON_FINITE_LOGITS = -1
NO_TOKEN_ALLOWED = -2
REJECTED = -3  # The row follows a wrong draft.
# A chunk's fault. Others are stages of the model: 0 is the embedding, and n + 1 is layer n.
NO_FAULT = -1
UNTRACED_FAULT = -2


class TokenScores(NamedTuple, Generic[Array]):
    """Log-probabilities, or logits, of one chosen token and the likeliest ones in each row."""

    chosen: Array  # [rows]
    ranks: Array  # [rows]
    top_ids: Array  # [rows, max_logprobs]
    top: Array  # [rows, max_logprobs]


class StepResult(NamedTuple):
    """What the host reads back from a step."""

    faults: list[int]  # For each chunk.
    tokens: list[int]  # For each row of the sampler.
    logprobs: TokenScores[np.ndarray] | None  # For each row, if any request asked.
    prompt_logprobs: TokenScores[np.ndarray] | None  # For each scored position, chunk by chunk.
    # A pooling model gives these in their place.
    vectors: np.ndarray | None = None  # [chunks that sample, width]
    token_vectors: np.ndarray | None = None  # [scored positions, width]


class TokenMask(NamedTuple):
    """What one sampling row may not draw next."""

    grammar: bytes | None  # A bit for each token, lowest first, set where it is allowed.
    banned: list[int]


class Step(Protocol):
    """A step that has been dispatched."""

    @property
    def output(self) -> SchedulerOutput: ...

    def sample(self, masks: dict[int, TokenMask]) -> None:
        """Dispatches the sampler, with masks by row. Call it before the next step starts."""

    def drafts(self, chunk: Chunk) -> tuple[int, ...]:
        """The ids of a chunk's drafts. It waits for a drafter, and not for the forward pass."""

    def read(self) -> StepResult:
        """Waits for the device."""


class Runner(Protocol):
    """What runs the scheduler's steps."""

    def start(self, output: SchedulerOutput) -> Step:
        """Dispatches the model's forward pass, without waiting for it."""

    def swap(self, swaps: np.ndarray) -> None:  # [swaps, 5]: a replica, and the fields of `Swap`
        """Starts to copy pages to and from the host. Later steps see the result."""

    def load_adapter(self, slot: int, parts: list[np.ndarray]) -> None:
        """Writes a `PackedAdapter`'s parts, after the steps that have started."""

    def reset(self) -> None:
        """Drops the device's state, which a failed step may have left in any condition."""
