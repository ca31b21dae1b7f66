"""Steps in flight: the programs that each dispatches, and the results that it waits for."""

import copy
from typing import TYPE_CHECKING, Any, Self

import jax
import numpy as np

from jax_engine.device.programs import Kind
from jax_engine.scheduling.request import Plan
from jax_engine.scheduling.runner_interface import NO_FAULT, StepResult, TokenMask

if TYPE_CHECKING:
    from jax_engine.device.runner import DeviceRunner


class DeviceStep:
    """A step in flight: the trunk, and the head for single tokens of the prompts."""

    def __init__(self, runner: "DeviceRunner", plan: Plan, token_head: Kind) -> None:
        self.plan = plan
        self._runner = runner
        programs = runner.programs
        self._words = words = programs.functions.format.pack(plan)
        batch = programs.functions.format.unpack(words)
        num_tokens = int(batch.query_starts[len(plan.chunks)])
        self._faults = runner.run(programs.fitting("trunk", num_tokens), words)

        scorer = programs.fitting(token_head, 1)
        starts = range(0, int(batch.num_scored), scorer.size)
        self._pieces = [runner.run(scorer, np.int32(i)) for i in starts]
        self._results: Any = None
        self._new_rows: tuple[np.ndarray, ...] = ()

    def follow(self, plan: Plan) -> Self:
        step = copy.copy(self)
        step.plan, step._pieces, step._faults = plan, [], None
        step._new_rows = (self._runner.programs.functions.format.pack_drafts(self._words, plan),)
        return step

    def _finish(self, results: Any) -> None:
        self._results = results
        # A CPU has nothing to copy. JAX 0.11 also ends a copy by taking the GIL on one of XLA's
        # threads, which aborts a process that has begun to exit.
        if self._runner.programs.mesh.devices.flat[0].platform != "cpu":
            jax.copy_to_host_async((self._faults, self._pieces, results))

    def _fetch(self) -> tuple[list[int], Any, Any]:
        """The chunks' faults, the single tokens' results, and the rest."""
        with self._runner.stages.step():  # The device reports a failure when its result is read.
            arrays = self._faults, self._pieces, self._results
            faults, pieces, results = jax.tree.map(np.asarray, arrays)
        joined = jax.tree.map(lambda *each: np.concatenate(each), *pieces) if pieces else None
        count = len(self.plan.chunks)
        return [NO_FAULT] * count if faults is None else faults[:count].tolist(), joined, results


class SamplingStep(DeviceStep):
    def __init__(self, runner: "DeviceRunner", plan: Plan) -> None:
        super().__init__(runner, plan, "score")

    def sample(self, masks: dict[int, TokenMask]) -> None:
        runner, tokens, scores = self._runner, None, None
        with runner.stages.step():
            if sampling := self.plan.sampling:
                program = runner.programs.fitting("sample", len(sampling))
                tokens, scores = runner.run(program, masks, *self._new_rows)
            wants_scores = any(chunk.request.params.logprobs is not None for chunk in sampling)
            self._finish((tokens, scores if wants_scores else None))

    def read(self) -> StepResult:
        faults, prompt_scores, (tokens, scores) = self._fetch()
        return StepResult(faults, [] if tokens is None else tokens.tolist(), scores, prompt_scores)


class PoolingStep(DeviceStep):
    def __init__(self, runner: "DeviceRunner", plan: Plan) -> None:
        super().__init__(runner, plan, "project")
        self._finish(runner.run(runner.programs.fitting("pool", 1)))

    def sample(self, masks: dict[int, TokenMask]) -> None:
        pass

    def read(self) -> StepResult:
        faults, token_vectors, vectors = self._fetch()
        ended = [index for index, chunk in enumerate(self.plan.chunks) if chunk.samples]
        return StepResult(faults, [], None, None, vectors[ended], token_vectors)
