"""A step is a few programs, run in order. A model's task decides which."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import Any, Protocol

import jax
import numpy as np

from jax_engine.programs.base import Program, ProgramKey
from jax_engine.programs.batch import BatchFormat
from jax_engine.programs.forward import Forward
from jax_engine.scheduler.runner_interface import NO_FAULT, Step
from jax_engine.scheduler.sequence import SchedulerOutput


class Dispatcher(Protocol):
    """What a step needs of `ModelRunner`."""

    format: BatchFormat

    def run(self, key: ProgramKey, *inputs: Any, batch: np.ndarray | None = None) -> Any: ...

    def prefetch(self, results: Any) -> None: ...

    def guard(self) -> AbstractContextManager[None]: ...


class ProgramSet(ABC):
    """All the programs of one engine."""

    def __init__(self, forward: Forward, token_head: Program, *others: Program) -> None:
        self.forward = forward
        self.token_head = token_head  # For single tokens of prompts.
        self.by_name = {program.name: program for program in (forward, token_head, *others)}

    @property
    def keys(self) -> list[ProgramKey]:
        return [each.key(size) for each in self.by_name.values() for size in each.buckets]

    def state(self) -> dict[str, jax.ShapeDtypeStruct]:
        return {name: a for each in self.by_name.values() for name, a in each.state().items()}

    @abstractmethod
    def start(self, runner: Dispatcher, output: SchedulerOutput) -> Step: ...

    @abstractmethod
    def reset(self) -> None:
        """Forgets what the device's state holds."""


class DeviceStep:
    """A step in flight. It starts with the forward pass, and the head for single tokens."""

    def __init__(self, runner: Dispatcher, programs: ProgramSet, output: SchedulerOutput) -> None:
        self.output, self._runner = output, runner
        self._words, batch = runner.format.pack(output)
        num_tokens = int(batch.query_starts[len(output.chunks)])
        self._faults = runner.run(programs.forward.key(num_tokens), batch=self._words)
        head = programs.token_head.key()
        starts = range(0, int(batch.num_scored), head.size)
        self._pieces = [runner.run(head, np.int32(start)) for start in starts]
        self._results: Any = None

    def _finish(self, results: Any) -> None:
        self._results = results
        self._runner.prefetch((self._faults, self._pieces, results))

    def _fetch(self) -> tuple[list[int], Any, Any]:
        """The chunks' faults, the single tokens' results, and the rest."""
        with self._runner.guard():  # The device reports a failure when its result is read.
            arrays = self._faults, self._pieces, self._results
            faults, pieces, results = jax.tree.map(np.asarray, arrays)
        joined = jax.tree.map(lambda *each: np.concatenate(each), *pieces) if pieces else None
        count = len(self.output.chunks)
        return [NO_FAULT] * count if faults is None else faults[:count].tolist(), joined, results
