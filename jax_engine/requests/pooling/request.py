"""One pooling request, from its vectors off the device to its output."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from jax_engine.outputs import PoolingOutput, PoolingRequestOutput
from jax_engine.scheduler.runner_interface import StepResult
from jax_engine.scheduler.sequence import Sequence


@dataclass(frozen=True, kw_only=True)
class Postprocessing:
    """What is done on the host to the head's outputs [..., width], in this order."""

    columns: list[int] | slice
    logit_mean: float
    logit_sigma: float
    activation: str | None

    def apply(self, values: np.ndarray) -> np.ndarray:
        values = (values[..., self.columns] - self.logit_mean) / self.logit_sigma
        if self.activation == "normalize":
            return unit_length(values)
        if self.activation == "sigmoid":
            return np.exp(np.minimum(values, 0)) / (1 + np.exp(-abs(values)))
        if self.activation == "softmax":
            weights = np.exp(values - values.max(axis=-1, keepdims=True))
            return weights / weights.sum(axis=-1, keepdims=True)
        return values


def unit_length(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


@dataclass(eq=False, kw_only=True)
class PoolingRequest:
    """A pooling request. It has one sequence, so it is also its own `SequenceOutput`."""

    request_id: str
    seq: Sequence
    width: int
    finish: Postprocessing
    # For a task with a row for each token: which of the request's scored positions are kept.
    kept: list[int] | slice | None

    finish_reason: str | None = None
    constraints: None = None
    _rows: list[np.ndarray] = field(default_factory=list)
    _error: str | None = None

    @property
    def completions(self) -> list["PoolingRequest"]:
        return [self]

    def receive(self, _: object, result: StepResult, rows: range, scored: range) -> None:
        if scored and result.token_vectors is not None:
            self._rows.append(result.token_vectors[scored.start : scored.stop].copy())
        if not rows:
            return
        if self.kept is None and result.vectors is not None:
            self._rows.append(result.vectors[rows[0]].copy())
        if all(np.isfinite(each).all() for each in self._rows):
            self.finish_reason = "stop"
        else:
            self.fail("the model produced NaN or infinity in its pooling head")

    def fail(self, cause: str) -> None:
        self.finish_reason, self._error = "error", cause

    def abort(self) -> None:
        self.fail("the request was aborted")

    def take_output(self, _: Iterable[object], *, finished: bool) -> PoolingRequestOutput:
        if self._error is not None:
            shape = (self.width,) if self.kept is None else (1, self.width)
            values = np.full(shape, np.nan, np.float32)
        elif self.kept is None:
            [values] = self._rows
        else:
            values = np.concatenate([np.empty((0, self.width), np.float32), *self._rows])[self.kept]
        return PoolingRequestOutput(
            request_id=self.request_id,
            prompt_token_ids=self.seq.tokens.tolist(),
            num_cached_tokens=self.seq.num_cached_tokens or 0,
            outputs=PoolingOutput(self.finish.apply(values)),
            finished=finished,
            error=self._error,
        )
