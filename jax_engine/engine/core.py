"""The loop that joins the scheduler, the runner and the requests."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from typing import Any, NamedTuple

import numpy as np

from jax_engine.console import logger
from jax_engine.errors import first_line
from jax_engine.requests.interface import MASK_SECONDS, Request, SequenceOutput
from jax_engine.scheduler import runner_interface as device
from jax_engine.scheduler.replicas import ReplicaSchedulers
from jax_engine.scheduler.runner_interface import Runner, Step, StepResult, TokenMask
from jax_engine.scheduler.scheduler import Scheduler
from jax_engine.scheduler.sequence import Chunk, SchedulerOutput, Sequence

# Hears of each completion that has gained tokens or has ended.
Listener = Callable[[Request[Any], SequenceOutput], None]


class _Owner(NamedTuple):
    """Where a sequence's results go."""

    request: Request[Any]
    completion: SequenceOutput
    listener: Listener


class EngineCore:
    """The step loop. It is not thread-safe: `Driver` or `EngineThread` owns it."""

    def __init__(
        self,
        new_scheduler: Callable[[], Scheduler | ReplicaSchedulers],
        runner: Runner,
        *,
        num_layers: int,
        guard: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
        check_ready: Callable[[], None] = lambda: None,  # Callers call it before `add`.
    ) -> None:
        self.scheduler, self._new_scheduler, self.runner = new_scheduler(), new_scheduler, runner
        self.guard, self.check_ready = guard, check_ready
        self._num_layers = num_layers
        self._owners: dict[Sequence, _Owner] = {}
        self._unread: Step | None = None
        self._paused: dict[Sequence, futures.Future[None]] = {}  # With their late masks.
        self._undrawn: dict[Sequence, Chunk] = {}  # What is left of their chunks in flight.

    @property
    def is_busy(self) -> bool:
        return bool(self._owners)

    def add(self, request: Request[Any], listener: Listener) -> None:
        for completion in request.completions:
            self._owners[completion.seq] = _Owner(request, completion, listener)
            completion.seq.may_pause = bool(completion.constraints)
            self.scheduler.add(completion.seq)

    def abort(self, request: Request[Any]) -> None:
        for completion in request.completions:
            if owner := self._owners.get(completion.seq):
                completion.abort()
                self._report(owner)

    def reset_prefix_cache(self) -> None:
        for cache in self.scheduler.caches:
            cache.reset_prefix_cache()

    def forget(self) -> None:
        """Drops all that an idle engine has left of its requests."""
        self.reset_prefix_cache()
        self._unread, self._undrawn = None, {}

    def step(self) -> None:
        """Starts a step, and reads the one before it while the device is busy.

        The sampler goes last because its masks depend on the tokens that were just read.
        """
        try:
            with self.guard():
                if self._paused:
                    self._resume()
                output = self.scheduler.schedule()
                if swaps := [(n, *x) for n, own in enumerate(output.by_replica) for x in own.swaps]:
                    self.runner.swap(np.array(swaps, np.int32))
                step = self.runner.start(output) if any(output.chunk_counts) else None
                if self._unread is not None:
                    self._deliver(self._unread)
                elif step is None:
                    futures.wait(self._paused.values(), MASK_SECONDS, futures.FIRST_COMPLETED)
                if step is not None:
                    step.sample(self._masks(output))
                self._unread = step
                if step is not None and self.scheduler.config.lookup and output.has_drafts:
                    self._follow_drafts(step)
        except BaseException as error:
            self._start_afresh(f"a step failed: {first_line(error)}")
            raise

    def _follow_drafts(self, step: Step) -> None:
        """Each token is drawn as it would be without drafts. A right one saves a forward pass."""
        self._unread = None
        self._deliver(step)
        while (output := self.scheduler.follow_drafts(step.output)).chunks:
            step = step.follow(output)
            step.sample(self._masks(output))
            self._deliver(step)

    def _masks(self, output: SchedulerOutput) -> dict[int, TokenMask]:
        rows = {
            row: constraints
            for row, chunk in output.other_rows.items()
            if (owner := self._owners.get(chunk.seq))
            and (constraints := owner.completion.constraints)
        }
        pending = {row: late for row, each in rows.items() if (late := each.pending_mask())}
        if pending:
            futures.wait([mask.done for mask in pending.values() if not mask.is_slow], MASK_SECONDS)
        for row, (done, _) in pending.items():
            if not done.done():
                self._pause(output.other_rows[row], done)
                del rows[row]
        chunks = output.other_rows
        return {row: mask for row, each in rows.items() if (mask := each.mask(chunks[row].seq))}

    def _pause(self, chunk: Chunk, mask: futures.Future[None]) -> None:
        """Its row is drawn with no mask, and that token is thrown away."""
        self._paused[chunk.seq] = mask
        self._undrawn[chunk.seq] = self.scheduler.pause(chunk)

    def _resume(self) -> None:
        for seq, mask in list(self._paused.items()):
            if seq not in self._owners or (mask.done() and seq not in self._undrawn):
                del self._paused[seq]
                self.scheduler.resume(seq)

    def _deliver(self, step: Step) -> None:
        undrawn, self._undrawn = self._undrawn, {}
        result = step.read()
        for chunk, fault, row, scored in self._news(step.output, result):
            if (owner := self._owners.get(chunk.seq)) is None:
                continue  # It ended while this step was in flight.
            request, completion, _ = owner
            if undrawn and chunk.seq in undrawn:
                chunk = undrawn[chunk.seq]
            token = result.tokens[row] if chunk.samples and result.tokens else None
            if fault != device.NO_FAULT or (token is not None and token < 0):
                self._fail(owner, fault, token)
                continue
            self.scheduler.complete(chunk, token)
            request.receive(completion, result, row if chunk.samples else None, scored)
            if chunk.samples:
                self._report(owner)

    def _news(
        self, output: SchedulerOutput, result: StepResult
    ) -> Iterator[tuple[Chunk, int, int, range]]:
        """The chunks that their requests must hear of, each with its fault, row and scored rows."""
        faults, tokens = result.faults, result.tokens
        is_sound = faults.count(device.NO_FAULT) == len(faults) and min(tokens, default=0) >= 0
        place, row, scored = 0, 0, range(0)
        for part in output.by_replica:
            left: Iterable[int] = range(count := len(part.decodes.seqs))
            if is_sound:
                left = self.scheduler.complete_decodes(part.decodes, tokens[row : row + count])
            for index in left:
                yield part.decodes.chunk(index), faults[place + index], row + index, range(0)
            place, row = place + count, row + count
            for chunk in part.others:
                scored = range(scored.stop, scored.stop + len(chunk.scored))
                yield chunk, faults[place], row, scored
                place, row = place + 1, row + chunk.samples

    def _fail(self, owner: _Owner, fault: int, token: int | None) -> None:
        tainted = fault != device.NO_FAULT or token == device.NON_FINITE_LOGITS
        cause = "its sampling parameters leave no token to choose"
        if tainted:
            cause = f"the model produced NaN or infinity {self._locate(fault)}"
        logger.warning("jax-engine: request %s failed: %s", owner.request.request_id, cause)
        owner.completion.fail(cause)
        self._report(owner, tainted=tainted)

    def _locate(self, fault: int) -> str:
        if fault == device.UNTRACED_FAULT:
            return "(debug_nans=True names the layer)"
        places = {
            device.NO_FAULT: "the output head",
            0: "the embedding",
            self._num_layers + 1: "the final norm",
        }
        return "in " + places.get(fault, f"layer {fault - 1}")

    def _report(self, owner: _Owner, *, tainted: bool = False) -> None:
        request, completion, listener = owner
        if completion.finish_reason is not None:
            del self._owners[completion.seq]
            self.scheduler.finish(completion.seq, tainted=tainted)
        listener(request, completion)

    def _start_afresh(self, cause: str) -> None:
        """After a step that broke off, neither the scheduler nor the cache can be trusted."""
        self.scheduler = self._new_scheduler()
        self.runner.reset()
        owners, self._owners, self._unread = self._owners, {}, None
        self._paused, self._undrawn = {}, {}
        for request, completion, listener in owners.values():
            completion.fail(cause)
            listener(request, completion)
