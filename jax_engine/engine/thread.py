"""Runs the engine on a thread of its own, for callers on event loops."""

import bisect
import contextlib
import functools
import math
import queue
import threading
import time
from asyncio import AbstractEventLoop
from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jax_engine.config.info import EngineStats
from jax_engine.console import logger
from jax_engine.engine.core import EngineCore
from jax_engine.errors import EngineDeadError, JaxEngineError, first_line
from jax_engine.requests.call import Call
from jax_engine.requests.interface import Request, SequenceOutput
from jax_engine.scheduler.sequence import Sequence

News = list[Any] | JaxEngineError
_QUEUE_SECONDS = [*(x * 10**power / 1000 for power in range(7) for x in (1, 2.5, 5)), math.inf]


@dataclass(eq=False)
class Subscription:
    """A call, and the event loop that waits for its outputs."""

    call: Call
    loop: AbstractEventLoop
    deliver: Callable[[News], None]  # It is called on `loop`.
    arrived_at: float = field(default_factory=time.monotonic)


class _Held(NamedTuple):
    """An order that waits for its turn."""

    order: Callable[[], object]
    needs_idle: bool


class EngineThread:
    """Any thread may call its public methods, and only `join` waits."""

    def __init__(self, engine: EngineCore, step_timeout: float | None) -> None:
        self.on_stuck: Callable[[str], None] = lambda cause: None
        self._engine = engine
        self._orders: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._open: set[Subscription] = set()
        self._tasks: set[Future[None]] = set()
        self._unscheduled: dict[Subscription, list[Sequence]] = {}  # Those in `_orders`.
        self._cause_of_death: str | None = None
        self._ended = threading.Event()
        # Only the thread itself writes these.
        self._changed: dict[Subscription, None] = {}
        self._held: deque[_Held] = deque()  # A task, and the orders that came after it.
        self._step_began: float | None = None
        self._queue_seconds, self._queue_time_counts = 0.0, [0] * len(_QUEUE_SECONDS)

        self._thread = threading.Thread(target=self._run, name="jax-engine", daemon=True)
        self._thread.start()
        if step_timeout is not None:
            threading.Thread(target=self._watch, args=[step_timeout], daemon=True).start()

    def start(self, subscription: Subscription) -> None:
        seqs = [x.seq for each in subscription.call.open_requests for x in each.completions]
        for request in subscription.call.open_requests:  # Its other samples share the prompt.
            first = next(iter(request.completions)).seq
            first.num_uncached = len(first.tokens)
        with self._lock:
            self.check_health()
            self._open.add(subscription)
            self._unscheduled[subscription] = seqs
        add = functools.partial(self._add, subscription)
        self._orders.put(lambda: self._held.append(_Held(add, needs_idle=False)))

    def abort(self, subscription: Subscription) -> None:
        """It takes no lock, so the garbage collector may call it at any moment."""
        self._orders.put(functools.partial(self._abort, subscription))

    def when_idle(self, task: Callable[[EngineCore], None]) -> Future[None]:
        """It runs after the calls that are open, and before those that start later."""
        done = Future[None]()
        with self._lock:
            self.check_health()
            self._tasks.add(done)
        run = functools.partial(self._do, task, done)
        self._orders.put(lambda: self._held.append(_Held(run, needs_idle=True)))
        return done

    @property
    def has_idle_tasks(self) -> bool:
        return any(not done.done() for done in self._tasks.copy())

    def reset_prefix_cache(self) -> None:
        self._orders.put(self._engine.reset_prefix_cache)

    def check_health(self) -> None:
        if self._cause_of_death is not None:
            raise EngineDeadError(self._cause_of_death)

    def stats(self) -> EngineStats:
        scheduler = self._engine.scheduler
        with self._lock:
            waiting = set[Sequence]().union(*scheduler.queues, *self._unscheduled.values())
        counts = [each.speculator.counts for each in scheduler.replicas if each.speculator]
        return EngineStats(
            running=scheduler.num_running,
            waiting=len(waiting),
            used_pages=sum(cache.num_used_pages for cache in scheduler.caches),
            total_pages=sum(sum(cache.config.num_pages) for cache in scheduler.caches),
            preemptions=scheduler.num_preemptions,
            waiting_tokens=sum(seq.num_uncached for seq in waiting),
            queue_seconds=self._queue_seconds,
            queue_time_counts=dict(zip(_QUEUE_SECONDS, self._queue_time_counts, strict=True)),
            drafts=sum(each.drafts for each in counts),
            draft_tokens=sum(each.draft_tokens for each in counts),
            accepted_tokens=tuple(map(sum, zip(*(each.accepted for each in counts), strict=True))),
        )

    def end(self, cause: str) -> None:
        """Fails the open calls and all later ones. The first cause stands."""
        with self._lock:
            self._cause_of_death = self._cause_of_death or cause
            ended, self._open = self._open, set()
            tasks, self._tasks = self._tasks, set()
        self._ended.set()
        self._orders.put(lambda: None)
        self._send({each: EngineDeadError(self._cause_of_death) for each in ended})
        for done in tasks:
            with contextlib.suppress(InvalidStateError):
                done.set_exception(EngineDeadError(self._cause_of_death))

    def join(self, seconds: float) -> bool:
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def _run(self) -> None:
        try:
            while not self._ended.is_set():
                if not (self._engine.is_busy or self._held):
                    self._orders.get()()
                for _ in range(self._orders.qsize()):
                    self._orders.get()()
                while self._held and not (self._held[0].needs_idle and self._engine.is_busy):
                    self._held.popleft().order()
                self._publish()
                if self._engine.is_busy and not self._ended.is_set():
                    self._step_began = time.monotonic()
                    self._engine.step()
                    self._step_began = None
                    self._publish()
        except EngineDeadError as error:
            self.end(str(error))
        except BaseException as error:
            if not self._ended.is_set():
                logger.exception("jax-engine: the engine died")
            self.end(f"the engine died: {first_line(error)}")

    def _watch(self, timeout: float) -> None:
        while not self._ended.wait(min(timeout / 4, 1)):
            if (began := self._step_began) is not None and time.monotonic() - began > timeout:
                cause = f"the engine is stuck: a step has run for over {timeout:g} seconds"
                self.end(cause)
                self.on_stuck(cause)

    def _add(self, subscription: Subscription) -> None:
        def listener(request: Request[Any], completion: SequenceOutput) -> None:
            subscription.call.record(request, completion)
            self._changed[subscription] = None
            if completion.finish_reason is not None and completion.seq.admitted_at is not None:
                self._queue_seconds += (
                    wait := completion.seq.admitted_at - subscription.arrived_at
                )
                self._queue_time_counts[bisect.bisect_left(_QUEUE_SECONDS, wait)] += 1

        try:
            self._engine.check_ready()
        except JaxEngineError as refusal:
            self._send({subscription: refusal})
            with self._lock:
                self._open.discard(subscription)
        else:
            for request in subscription.call.open_requests:
                self._engine.add(request, listener)
                seq, caches = next(iter(request.completions)).seq, self._engine.scheduler.caches
                cached = max(each.count_shared(seq, set()) for each in caches)
                seq.num_uncached = len(seq.tokens) - cached * caches[0].config.page_size
        with self._lock:
            del self._unscheduled[subscription]

    def _do(self, task: Callable[[EngineCore], None], done: Future[None]) -> None:
        with contextlib.suppress(InvalidStateError):  # It was cancelled, or the engine has ended.
            try:
                if not done.done():
                    task(self._engine)
            except Exception as error:
                done.set_exception(error)
            else:
                done.set_result(None)
        with self._lock:
            self._tasks.discard(done)

    def _abort(self, subscription: Subscription) -> None:
        def abort() -> None:
            for request in subscription.call.open_requests:
                self._engine.abort(request)

        abort()
        self._held.append(_Held(abort, needs_idle=False))  # It may not have been added yet.

    def _publish(self) -> None:
        changed, self._changed = self._changed, {}
        self._send({each: each.call.collect().outputs for each in changed})
        with self._lock:
            self._open.difference_update(each for each in changed if not each.call.open_requests)

    def _send(self, news: dict[Subscription, News]) -> None:
        """Wakes each loop once, however many requests it has."""
        by_loop: dict[AbstractEventLoop, dict[Subscription, News]] = defaultdict(dict)
        for subscription, item in news.items():
            by_loop[subscription.loop][subscription] = item
        for loop, own in by_loop.items():
            try:
                loop.call_soon_threadsafe(_deliver, own)
            except RuntimeError:  # The loop is closed, so no one is listening.
                for subscription in own:
                    self.abort(subscription)


def _deliver(news: dict[Subscription, News]) -> None:
    for subscription, item in news.items():
        subscription.deliver(item)
