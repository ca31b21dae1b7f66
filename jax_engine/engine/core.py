"""The loop that joins the scheduler, the runner and the requests."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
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


class _Result(NamedTuple):
    """One chunk's part of a `StepResult`."""

    seq: Sequence
    fault: int
    rows: range  # Those with its new tokens.
    scored: range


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
            if self.scheduler.config.speculation:
                completion.seq.ending_ids = None
            self.scheduler.add(completion.seq)

    def abort(self, request: Request[Any]) -> None:
        for completion in request.completions:
            if owner := self._owners.get(completion.seq):
                completion.abort()
                self._report(owner)

    def reset_prefix_cache(self) -> None:
        for replica in self.scheduler.replicas:
            replica.cache.reset_prefix_cache()
            replica.encoder_cache.reset()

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
                unread, completed = self._unread, None
                if unread and self.scheduler.config.speculation and unread.output.has_drafts:
                    completed = self._complete(unread)  # The accepted drafts decide what is next.
                output = self.scheduler.schedule()
                self._load(output)
                step = self.runner.start(output) if any(output.chunk_counts) else None
                if unread is not None:
                    self._deliver(*completed or self._complete(unread))
                elif step is None:
                    futures.wait(self._paused.values(), MASK_SECONDS, futures.FIRST_COMPLETED)
                if step is not None:
                    step.sample(self._masks(step))
                self._unread = step
        except BaseException as error:
            self._start_afresh(f"a step failed: {first_line(error)}")
            raise

    def _load(self, output: SchedulerOutput) -> None:
        """What the step needs from the host: pages of the prefix cache, and adapters."""
        if swaps := [(n, *x) for n, own in enumerate(output.by_replica) for x in own.swaps]:
            self.runner.swap(np.array(swaps, np.int32))
        for slot, adapter in (each for own in output.by_replica for each in own.adapter_loads):
            self.runner.load_adapter(slot, adapter.parts)

    def _masks(self, step: Step) -> dict[int, TokenMask]:
        chunks = step.output.other_rows
        sources = {
            row: (constraints, step.drafts(chunk))
            for row, chunk in chunks.items()
            if (owner := self._owners.get(chunk.seq))
            and (constraints := owner.completion.constraints)
        }
        pending = {row: late for row, (x, ids) in sources.items() if (late := x.pending_mask(ids))}
        if pending:
            futures.wait([mask.done for mask in pending.values() if not mask.is_slow], MASK_SECONDS)
        for row, (done, _) in pending.items():
            if not done.done():
                self._pause(chunks[row], done)
                del sources[row]
        return {
            row: mask
            for first, (source, drafts) in sources.items()
            for row, mask in enumerate(source.masks(chunks[first].seq, drafts), first)
            if mask is not None
        }

    def _pause(self, chunk: Chunk, mask: futures.Future[None]) -> None:
        """Its rows are drawn with no mask, and those tokens are thrown away."""
        self._paused[chunk.seq] = mask
        self._undrawn[chunk.seq] = self.scheduler.pause(chunk)

    def _resume(self) -> None:
        for seq, mask in list(self._paused.items()):
            if seq not in self._owners or (mask.done() and seq not in self._undrawn):
                del self._paused[seq]
                self.scheduler.resume(seq)

    def _complete(self, step: Step) -> tuple[StepResult, list[_Result]]:
        """Reads a step, and tells the scheduler. Returns what the requests must hear of."""
        result, news = step.read(), list[_Result]()
        faults, row, scored = iter(result.faults), 0, range(0)
        for part in step.output.by_replica:
            first, row = row, row + len(part.decodes.seqs)
            tokens = result.tokens[first:row]
            news += self._complete_decodes(part.decodes.seqs, tokens, faults, first)
            for chunk, fault in zip(part.others, faults, strict=False):
                first, row = row, row + chunk.num_rows
                scored = range(scored.stop, scored.stop + len(chunk.scored))
                if chunk.seq not in self._owners:
                    continue  # It ended while this step was in flight.
                if chunk.drafts and fault != device.NO_FAULT:
                    self.scheduler.retry_without_drafts(chunk)
                    continue
                own = self._undrawn.get(chunk.seq, chunk)
                count = self._complete_chunk(own, fault, result.tokens[first:row][: own.num_rows])
                news.append(_Result(chunk.seq, fault, range(first, first + count), scored))
        self._undrawn = {}
        return result, news

    def _complete_decodes(
        self, seqs: list[Sequence], tokens: list[int], faults: Iterator[int], first_row: int
    ) -> Iterator[_Result]:
        """Most only gain a token. Yields those that fail, end or must hear of every one."""
        for row, seq, token, fault in zip(itertools.count(first_row), seqs, tokens, faults):
            if fault == device.NO_FAULT and token >= 0 and seq in self._owners:
                seq.tokens.append(token)
                if seq.ending_ids is not None and token not in seq.ending_ids:
                    continue
            yield _Result(seq, fault, range(row, row + 1), range(0))

    def _complete_chunk(self, chunk: Chunk, fault: int, tokens: list[int]) -> int:
        """Returns how many of its rows count."""
        if device.REJECTED in tokens:
            del tokens[tokens.index(device.REJECTED) :]
        if fault == device.NO_FAULT and not (tokens and tokens[0] < 0):
            self.scheduler.complete(chunk, tokens)
        return len(tokens) or chunk.samples

    def _deliver(self, result: StepResult, news: list[_Result]) -> None:
        for seq, fault, rows, scored in news:
            if (owner := self._owners.get(seq)) is None:
                continue
            token = result.tokens[rows[0]] if rows and result.tokens else 0
            if fault != device.NO_FAULT or token < 0:
                self._fail(owner, fault, token)
                continue
            owner.request.receive(owner.completion, result, rows, scored)
            if rows:
                self._report(owner)

    def _fail(self, owner: _Owner, fault: int, token: int) -> None:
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
