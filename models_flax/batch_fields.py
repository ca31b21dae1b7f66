"""Inputs that a model adds to the batch. They reach the device in the step's one transfer."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Literal

from numpy.typing import ArrayLike

from jax_engine.scheduler.sequence import Chunk


@dataclass(frozen=True)
class BatchField(ABC):
    """An int32 for each token or sequence. Either way, the model reads it as [tokens]."""

    name: ClassVar[str]
    per: ClassVar[Literal["token", "sequence"]]

    @abstractmethod
    def fill(self, chunk: Chunk) -> ArrayLike:
        """Runs on the host. It returns one value, or one for each of `chunk.positions`."""
