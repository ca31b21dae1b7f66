"""The steps of a model that has a drafter on the device."""

import functools
from typing import Any

import jax
import numpy as np

from jax_engine.models_flax.spec import DrafterSpec
from jax_engine.programs.base import Dispatcher, ProgramKey
from jax_engine.programs.drafting import DraftExtend, DraftForward, DraftSample
from jax_engine.programs.forward import Forward
from jax_engine.programs.generation import GenerationPrograms, GenerationStep
from jax_engine.programs.sampling import Sample
from jax_engine.scheduler.runner_interface import TokenMask
from jax_engine.scheduler.sequence import Chunk, SchedulerOutput


class DraftingPrograms(GenerationPrograms):
    """Those of generation, and the drafter's three."""

    def __init__(
        self,
        forward: Forward,
        sample: Sample,
        head_rows: int | None,
        buckets: tuple[int, ...],  # Of the sequences that draft in one step.
        drafter: DrafterSpec,
    ) -> None:
        super().__init__(forward, sample, head_rows)
        slots, is_head = forward.slots, drafter.is_head
        self.draft_extend = DraftExtend(
            buckets=forward.buckets,
            slots=slots,
            hidden_size=drafter.hidden_size,
            is_head=is_head,
            num_taps=len(drafter.taps),
        )
        self.draft_sample = DraftSample(buckets=buckets, slots=slots, sampler=sample.sampler)
        self.draft_forward = DraftForward(buckets=buckets, slots=slots, is_head=is_head)
        self.add([self.draft_extend, self.draft_sample])
        self.add([self.draft_forward] * (forward.most_drafts > 1))

    def _step(self, runner: Dispatcher, output: SchedulerOutput) -> GenerationStep:
        return DraftingStep(runner, self, output)


class DraftingStep(GenerationStep):
    """It drafts before its forward pass."""

    def __init__(
        self, runner: Dispatcher, programs: DraftingPrograms, output: SchedulerOutput
    ) -> None:
        self._programs = programs
        self._drafts: Any = None
        super().__init__(runner, programs, output)

    def drafts(self, chunk: Chunk) -> tuple[int, ...]:
        if not chunk.drafts:
            return ()
        slot = (chunk.seq.replica or 0) * self._programs.forward.slots + chunk.slot
        return tuple(self._read_drafts[slot, : len(chunk.drafts)].tolist())

    def sample(self, masks: dict[int, TokenMask]) -> None:
        super().sample(masks)
        if (extend := self._programs.draft_extend).is_head:
            with self._runner.guard():
                self._runner.run(extend.key(self._num_tokens))

    @functools.cached_property
    def _read_drafts(self) -> np.ndarray:  # [replicas * slots, most_drafts]
        with self._runner.guard():
            return np.asarray(self._drafts)

    def _forward(self, key: ProgramKey, words: np.ndarray, *inputs: np.ndarray) -> jax.Array:
        runner, programs, parts = self._runner, self._programs, self.output.by_replica
        if any(part.drafter_chunks for part in parts):
            outputs = tuple(SchedulerOutput(part.drafter_chunks, ()) for part in parts)
            packed = runner.input_batch.pack(outputs, with_fields=False)
            runner.run(programs.draft_extend.key(packed.num_tokens), batch=packed.words)
        if not self.output.has_drafts:
            return super()._forward(key, words, *inputs)
        counts = [[len(chunk.drafts) for chunk in part.others if chunk.drafts] for part in parts]
        seqs = max(map(len, counts))
        sample = programs.draft_sample.key(seqs)
        self._drafts = runner.run(sample, np.int32(0), batch=words)
        for depth in range(1, max(max(own, default=0) for own in counts)):
            runner.run(programs.draft_forward.key(seqs), np.int32(depth - 1))
            self._drafts = runner.run(sample, np.int32(depth))
        return runner.run(key, *inputs)
