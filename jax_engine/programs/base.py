"""The interface of a program: a function that is compiled ahead of time, once for each bucket."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

import jax
import numpy as np

from jax_engine.models_flax.batch_fields import BatchField
from jax_engine.models_flax.context import BuildContext
from jax_engine.models_flax.decoder import Decoder
from jax_engine.pallas_kernels.numerics import pad_axis
from jax_engine.platforms.platform import Platform
from jax_engine.programs.input_batch import InputBatch

# What stays on the device from step to step: "kv_caches", and the arrays that programs declare.
State = dict[str, Any]
# Heads take a prompt's tokens this many at a time, which bounds the logits that are held at once.
SCORE_ROWS = 128


class ProgramKey(NamedTuple):
    """Names one compiled program."""

    name: str
    size: int

    def __str__(self) -> str:
        return f"the {self.name} program of size {self.size}"


@dataclass(frozen=True, kw_only=True)
class Program(ABC):
    """A step's function. Its fields key the cache of traces, so they hold all that it needs."""

    name: ClassVar[str]
    # Then a new batch is passed in as it is, which spares a call to `device_put`.
    returns_batch: ClassVar[bool] = False
    # The others are compiled for no size of KV cache, so a new size leaves them in the cache.
    uses_kv_cache: ClassVar[bool] = False
    # The mesh's axes over which axis 0 of the inputs is split. With none, all get the same.
    input_axes: ClassVar[tuple[str, ...]] = ()
    result_axes: ClassVar[tuple[str, ...]] = ()  # Likewise. With none, every device has all of it.
    buckets: tuple[int, ...]

    def key(self, count: int = 1) -> ProgramKey:
        return ProgramKey(self.name, next(size for size in self.buckets if size >= count))

    @property
    def batch_fields(self) -> tuple[BatchField, ...]:
        """The inputs that it adds to the batch."""
        return ()

    def weights(self, model: Decoder) -> Any:
        """The part of the model that it reads."""
        return model.output_head

    def settings(self, model: Decoder, context: BuildContext) -> object:
        """All that its trace takes from the model, beside the specs of its weights."""
        return model.spec, context

    def own_state(self, state: State) -> State:
        return {
            name: each for name, each in state.items() if self.uses_kv_cache or name != "kv_caches"
        }

    def state(self) -> dict[str, jax.ShapeDtypeStruct]:
        """The arrays that it adds to the state. Each replica has its own, at first zeros."""
        return {}

    def inputs(self, size: int) -> tuple[Any, ...]:
        """The shapes of what it takes beside the batch."""
        return ()

    def pack(self, size: int, *inputs: Any) -> tuple[Any, ...]:
        """Turns the inputs, as hosts send them, into arrays. A split one may be None, for zeros."""
        return inputs

    def temporary_bytes(self, model: Decoder, context: BuildContext, platform: Platform) -> float:
        """An estimate for its largest bucket."""
        return 0

    @abstractmethod
    def __call__(self, *arguments: Any, **keywords: Any) -> tuple[State, Any]:
        """Runs on each device, with the bucket, the weights, the state, the batch and the inputs.

        Returns the arrays of the state that it has changed, and its result. The host gets the
        replicas' results one after another, on axis 0.
        """


class Dispatcher(Protocol):
    """What a step needs of `ModelRunner`."""

    input_batch: InputBatch

    def run(self, key: ProgramKey, *inputs: Any, batch: np.ndarray | None = None) -> Any: ...

    def prefetch(self, results: Any) -> None: ...

    def guard(self) -> AbstractContextManager[None]: ...


def rows_from(array: jax.Array, start: jax.Array, count: int) -> jax.Array:  # [tokens] -> [count]
    return jax.lax.dynamic_slice_in_dim(pad_axis(array, 0, len(array) + count), start, count)
