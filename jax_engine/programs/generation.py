"""The steps of a model that generates."""

import numpy as np

from jax_engine.programs.base import SCORE_ROWS, Dispatcher
from jax_engine.programs.forward import Forward
from jax_engine.programs.readout import READOUT_ROWS, Readout
from jax_engine.programs.sampling import LoadSlot, Sample, Score
from jax_engine.programs.steps import DeviceStep, ProgramSet, used_rows
from jax_engine.sampling.metadata import uses_slot_tables
from jax_engine.sampling.slot_tables import SlotLoader
from jax_engine.scheduler.runner_interface import Step, StepResult, TokenMask
from jax_engine.scheduler.sequence import SchedulerOutput

_SLOT_ENTRIES = 1024


class GenerationPrograms(ProgramSet):
    """The forward pass, the sampler, prompt log-probabilities, and the slots' tables."""

    def __init__(self, forward: Forward, sample: Sample, head_rows: int | None = None) -> None:
        """`head_rows` is the bucket of the heads for prompts, if it must be the sampler's."""
        self.sample, self._load_slot = sample, LoadSlot(buckets=(_SLOT_ENTRIES,))
        self._slots = [
            SlotLoader(_SLOT_ENTRIES, sample.vocab_size, first_slot=replica * forward.slots)
            for replica in range(sample.replicas)
        ]
        rows = head_rows or min(SCORE_ROWS, forward.buckets[-1])
        score = Score(buckets=(rows,), sampler=sample.sampler)
        self.readout = Readout(buckets=(head_rows or READOUT_ROWS,))
        super().__init__(forward, score, sample, self._load_slot, self.readout)

    def start(self, runner: Dispatcher, output: SchedulerOutput) -> Step:
        step = self._step(runner, output)
        for seq in output.admitted:
            loader = self._slots[seq.replica or 0]
            for entries in loader.entries(seq) if uses_slot_tables(seq.params) else ():
                runner.run(self._load_slot.key(), entries)
        return step

    def reset(self) -> None:
        for loader in self._slots:
            loader.forget()

    def _step(self, runner: Dispatcher, output: SchedulerOutput) -> "GenerationStep":
        return GenerationStep(runner, self, output)


class GenerationStep(DeviceStep):
    """Its sampler runs later than its forward pass, once the masks are known."""

    def __init__(
        self, runner: Dispatcher, programs: GenerationPrograms, output: SchedulerOutput
    ) -> None:
        super().__init__(runner, programs, output)
        self._sample = programs.sample
        if self._pieces:
            programs.readout.fill_arrays(runner, output)

    def sample(self, masks: dict[int, TokenMask]) -> None:
        tokens = scores = None
        with self._runner.guard():
            if any(counts := self.output.row_counts):
                key = self._sample.key(max(counts))
                if masks:
                    places = used_rows(np.arange(len(counts) * key.size), counts).tolist()
                    masks = {places[row]: mask for row, mask in masks.items()}
                tokens, scores = self._runner.run(key, masks)
            others = self.output.other_rows.values()
            wants_scores = any(chunk.seq.params.logprobs is not None for chunk in others)
            self._finish((tokens, scores if wants_scores else None))

    def read(self) -> StepResult:
        faults, prompt_scores, (tokens, scores) = self._fetch()
        if tokens is None:
            return StepResult(faults, [], None, prompt_scores)
        counts = self.output.row_counts
        scores = scores and scores._make(used_rows(each, counts) for each in scores)
        return StepResult(faults, used_rows(tokens, counts).tolist(), scores, prompt_scores)
