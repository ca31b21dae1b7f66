"""The loop that joins the scheduler, the runner and the jobs."""

import contextlib
from collections.abc import Callable
from concurrent import futures
from typing import Any, NamedTuple

from jax_engine.console import logger
from jax_engine.errors import first_line
from jax_engine.scheduling import runner_interface as device
from jax_engine.scheduling.jobs import MASK_SECONDS, Job, Part
from jax_engine.scheduling.request import Chunk, Plan, Request
from jax_engine.scheduling.runner_interface import Runner, Step, TokenMask
from jax_engine.scheduling.scheduler import Scheduler

# Hears of each completion that has gained a token or has ended.
Listener = Callable[[Job[Any], Part], None]


class _Owner(NamedTuple):
    job: Job[Any]
    completion: Part
    listener: Listener


class Engine:
    """Not thread-safe: `Driver` makes callers take turns, and `EngineThread` has it alone."""

    def __init__(self, scheduler: Scheduler, runner: Runner, num_layers: int) -> None:
        self.scheduler = scheduler
        self.runner = runner
        self.guard: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
        self.check_ready: Callable[[], None] = lambda: None  # Call it before `add`.
        self._num_layers = num_layers
        self._owners: dict[Request, _Owner] = {}
        self._unread: Step | None = None
        self._paused: dict[Request, futures.Future[None]] = {}  # With their late masks.
        self._undrawn: dict[Request, Chunk] = {}  # What is left of their chunks in flight.

    @property
    def is_busy(self) -> bool:
        return bool(self._owners)

    def add(self, job: Job[Any], listener: Listener) -> None:
        for completion in job.completions:
            self._owners[completion.request] = _Owner(job, completion, listener)
            self.scheduler.add(completion.request)

    def abort(self, job: Job[Any]) -> None:
        for completion in job.completions:
            if owner := self._owners.get(completion.request):
                completion.abort()
                self._report(owner)

    def forget(self) -> None:
        """Drops all that an idle engine has left of its requests."""
        self.scheduler.pool.forget_all()
        self._unread, self._undrawn = None, {}

    def step(self) -> None:
        """Starts a step, and reads the one before it while the device is busy.

        The sampler goes last because its masks depend on the tokens that were just read.
        """
        try:
            with self.guard():
                if self._paused:
                    self._resume()
                plan = self.scheduler.schedule()
                step = self.runner.start(plan) if plan.chunks else None
                if self._unread is not None:
                    self._deliver(self._unread)
                elif step is None:
                    futures.wait(self._paused.values(), MASK_SECONDS, futures.FIRST_COMPLETED)
                if step is not None:
                    step.sample(self._masks(plan))
                self._unread = step
                if step is not None and self.scheduler.lookup and plan.has_drafts:
                    self._follow_drafts(step)
        except BaseException as error:
            self._start_afresh(f"a step failed: {first_line(error)}")
            raise

    def _follow_drafts(self, step: Step) -> None:
        """Each token is drawn as it would be without drafts. A right one only spares the trunk."""
        self._unread = None
        self._deliver(step)
        while (plan := self.scheduler.follow_drafts(step.plan)).chunks:
            step = step.follow(plan)
            step.sample(self._masks(plan))
            self._deliver(step)

    def _masks(self, plan: Plan) -> dict[int, TokenMask]:
        parts = {
            row: owner.completion
            for row, chunk in enumerate(plan.sampling)
            if (owner := self._owners.get(chunk.request))
        }
        pending = {row: late for row, part in parts.items() if (late := part.pending_mask())}
        if pending:
            futures.wait([mask.done for mask in pending.values() if not mask.is_slow], MASK_SECONDS)
        for row, (done, _) in pending.items():
            if not done.done():
                self._pause(plan.sampling[row], done)
                del parts[row]
        return {row: mask for row, part in parts.items() if (mask := part.mask())}

    def _pause(self, chunk: Chunk, mask: futures.Future[None]) -> None:
        """Its row is drawn with no mask, and that token is thrown away."""
        self._paused[chunk.request] = mask
        self._undrawn[chunk.request] = self.scheduler.pause(chunk)

    def _resume(self) -> None:
        for request, mask in list(self._paused.items()):
            if request not in self._owners or (mask.done() and request not in self._undrawn):
                del self._paused[request]
                self.scheduler.resume(request)

    def _deliver(self, step: Step) -> None:
        undrawn, self._undrawn = self._undrawn, {}
        result = step.read()
        row, scored = -1, range(0)
        for chunk, fault in zip(step.plan.chunks, result.faults, strict=True):
            row += chunk.samples
            if scored or chunk.scored:
                scored = range(scored.stop, scored.stop + len(chunk.scored))
            if (owner := self._owners.get(chunk.request)) is None:
                continue  # It ended while this step was in flight.
            job, completion, _ = owner
            if undrawn and chunk.request in undrawn:
                chunk = undrawn[chunk.request]
            token = result.tokens[row] if chunk.samples and result.tokens else None
            if fault != device.NO_FAULT or (token is not None and token < 0):
                self._fail(owner, fault, token)
                continue
            self.scheduler.complete(chunk, token)
            job.receive(completion, result, row if chunk.samples else None, scored)
            if chunk.samples:
                self._report(owner)

    def _fail(self, owner: _Owner, fault: int, token: int | None) -> None:
        tainted = fault != device.NO_FAULT or token == device.NON_FINITE_LOGITS
        cause = "its sampling parameters leave no token to choose"
        if tainted:
            cause = f"the model produced NaN or infinity {self._locate(fault)}"
        logger.warning("jax-engine: request %s failed: %s", owner.job.request_id, cause)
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
        job, completion, listener = owner
        if completion.finish_reason is not None:
            del self._owners[completion.request]
            self.scheduler.finish(completion.request, tainted=tainted)
        listener(job, completion)

    def _start_afresh(self, cause: str) -> None:
        """After a step that broke off anywhere, neither the books nor the pool can be trusted."""
        old = self.scheduler
        self.scheduler = Scheduler(old.limits, prefix_caching=old.prefix_caching, lookup=old.lookup)
        self.runner.reset()
        owners, self._owners, self._unread = self._owners, {}, None
        self._paused, self._undrawn = {}, {}
        for job, completion, listener in owners.values():
            completion.fail(cause)
            listener(job, completion)
