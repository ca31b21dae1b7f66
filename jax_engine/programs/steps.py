"""A step is a few programs, run in order. A model's task decides which."""

from abc import ABC, abstractmethod
from typing import Any

import jax
import numpy as np

from jax_engine.programs.base import Dispatcher, Program, ProgramKey
from jax_engine.programs.forward import Forward
from jax_engine.programs.images import ImagePrograms
from jax_engine.scheduler.runner_interface import Step
from jax_engine.scheduler.sequence import Chunk, SchedulerOutput


class ProgramSet(ABC):
    """All the programs of one engine."""

    def __init__(self, forward: Forward, token_head: Program, *others: Program) -> None:
        self.forward = forward
        self.token_head = token_head  # For single tokens of prompts.
        self.by_name = {program.name: program for program in (forward, token_head, *others)}
        self.images: ImagePrograms | None = None

    def add_images(self, images: ImagePrograms) -> None:
        self.images = images
        self.add([images.encode, images.forward])

    def add(self, programs: list[Program]) -> None:
        self.by_name |= {program.name: program for program in programs}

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
        packed = runner.input_batch.pack(output.by_replica)
        batch, self._num_tokens = packed.words, packed.num_tokens
        if programs.images is not None and any(part.images for part in output.by_replica):
            key, inputs = programs.images.prepare(runner, output, batch, self._num_tokens)
            self._faults = self._forward(key, batch, *inputs)
        else:
            self._faults = self._forward(programs.forward.key(self._num_tokens), batch)
        head = programs.token_head.key()
        self._num_scored = [int(each.num_scored) for each in packed.batches]
        starts = range(0, max(self._num_scored), head.size)
        self._pieces = [runner.run(head, np.int32(start)) for start in starts]
        self._results: Any = None

    def drafts(self, chunk: Chunk) -> tuple[int, ...]:
        return chunk.drafts

    def _forward(self, key: ProgramKey, words: np.ndarray, *inputs: np.ndarray) -> jax.Array:
        return self._runner.run(key, *inputs, batch=words)

    def _finish(self, results: Any) -> None:
        self._results = results
        self._runner.prefetch((self._faults, self._pieces, results))

    def _fetch(self) -> tuple[list[int], Any, Any]:
        """The chunks' faults, the single tokens' results, and the rest."""
        with self._runner.guard():  # The device reports a failure when its result is read.
            arrays = self._faults, self._pieces, self._results
            faults, pieces, results = jax.tree.map(np.asarray, arrays)

        def join(*arrays: np.ndarray) -> np.ndarray:
            by_replica = zip(*(np.split(each, len(counts)) for each in arrays), strict=True)
            whole = np.concatenate([piece for own in by_replica for piece in own])
            return used_rows(whole, self._num_scored)

        counts = self.output.chunk_counts
        faults = used_rows(faults, counts).tolist()
        return faults, jax.tree.map(join, *pieces) if pieces else None, results


def used_rows(array: np.ndarray, counts: list[int]) -> np.ndarray:
    """A result has equally many rows from each replica in turn. The first `counts` are used."""
    if len(counts) == 1:
        return array[: counts[0]]
    size = len(array) // len(counts)
    return np.concatenate([array[n * size :][:count] for n, count in enumerate(counts)])
