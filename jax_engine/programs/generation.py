"""The steps of a model that generates."""

import copy
from typing import Self

import numpy as np

from jax_engine.programs.base import SCORE_ROWS
from jax_engine.programs.forward import Forward
from jax_engine.programs.sampling import LoadSlot, Sample, Score
from jax_engine.programs.steps import DeviceStep, Dispatcher, ProgramSet
from jax_engine.sampling.metadata import uses_slot_tables
from jax_engine.sampling.slot_tables import SlotLoader
from jax_engine.scheduler.runner_interface import Step, StepResult, TokenMask
from jax_engine.scheduler.sequence import SchedulerOutput

_SLOT_ENTRIES = 1024


class GenerationPrograms(ProgramSet):
    """The forward pass, the sampler, prompt log-probabilities, and the slots' tables."""

    def __init__(self, forward: Forward, sample: Sample) -> None:
        self.sample, self._load_slot = sample, LoadSlot(buckets=(_SLOT_ENTRIES,))
        self._slots = SlotLoader(_SLOT_ENTRIES, sample.vocab_size)
        score = Score(buckets=(min(SCORE_ROWS, forward.buckets[-1]),), sampler=sample.sampler)
        super().__init__(forward, score, sample, self._load_slot)

    def start(self, runner: Dispatcher, output: SchedulerOutput) -> Step:
        step = GenerationStep(runner, self, output)
        for seq in output.admitted:
            for entries in self._slots.entries(seq) if uses_slot_tables(seq.params) else ():
                runner.run(self._load_slot.key(), entries)
        return step

    def reset(self) -> None:
        self._slots.forget()


class GenerationStep(DeviceStep):
    """Its sampler runs later than its forward pass, once the masks are known."""

    def __init__(
        self, runner: Dispatcher, programs: GenerationPrograms, output: SchedulerOutput
    ) -> None:
        super().__init__(runner, programs, output)
        self._sample = programs.sample
        self._new_batch: np.ndarray | None = None

    def sample(self, masks: dict[int, TokenMask]) -> None:
        tokens = scores = None
        with self._runner.guard():
            if sampling := self.output.sampling:
                key = self._sample.key(len(sampling))
                tokens, scores = self._runner.run(key, masks, batch=self._new_batch)
            wants_scores = any(chunk.seq.params.logprobs is not None for chunk in sampling)
            self._finish((tokens, scores if wants_scores else None))

    def follow(self, output: SchedulerOutput) -> Self:
        step = copy.copy(self)
        step.output, step._pieces, step._faults = output, [], None
        step._new_batch = self._runner.format.pack_drafts(self._words, output)
        return step

    def read(self) -> StepResult:
        faults, prompt_scores, (tokens, scores) = self._fetch()
        return StepResult(faults, [] if tokens is None else tokens.tolist(), scores, prompt_scores)
