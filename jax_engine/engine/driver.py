import contextlib
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from types import FrameType
from typing import Any

from jax_engine.engine.core import EngineCore
from jax_engine.errors import JaxEngineError
from jax_engine.requests.call import Call, Progress
from jax_engine.requests.interface import Request


class Driver:
    """Runs the engine on its callers' threads: whoever waits for a result takes the next step."""

    def __init__(self, engine: EngineCore) -> None:
        self._engine: EngineCore | None = engine
        self._lock = threading.Lock()
        self._next_in_line = threading.Lock()
        self._entrance = threading.Lock()
        self._abandoned: deque[Request[Any]] = deque()

    @contextlib.contextmanager
    def turn(self) -> Iterator[EngineCore]:
        """Sole use of the engine. Ctrl-C takes effect when the turn ends."""
        with _deferred_interrupt(), contextlib.ExitStack() as held:
            # Without the second lock a busy caller takes every turn, and the others cannot join.
            with self._next_in_line:
                held.enter_context(self._lock)
            if self._engine is None:
                raise JaxEngineError("this LLM is closed")
            while self._abandoned:
                self._engine.abort(self._abandoned.popleft())
            yield self._engine

    def when_idle(self, task: Callable[[EngineCore], None]) -> None:
        """Runs the open requests to their end, and then `task`. New calls wait."""
        with self._entrance:
            while True:
                with self.turn() as engine:
                    if not engine.is_busy:
                        return task(engine)
                    engine.step()

    def close(self) -> None:
        with self._next_in_line, self._lock:
            self._engine = None

    def run(
        self, requests: Sequence[Request[Any]], *, stream: bool
    ) -> Generator[Progress, None, None]:
        """Yields after each step: the new parts if `stream`, or else the finished requests."""
        call = Call(requests, stream=stream)
        try:
            with self._entrance, self.turn() as engine:
                engine.check_ready()
                for request in requests:
                    engine.add(request, call.record)
            while call.open_requests:
                with self.turn() as engine:
                    if not call.has_updates:  # Another caller's step may have served this one too.
                        engine.step()
                    progress = call.collect()
                yield progress
        finally:
            # The garbage collector can close a generator in the middle of a turn, so this only
            # leaves a note for the next one.
            self._abandoned.extend(call.open_requests)


@contextlib.contextmanager
def _deferred_interrupt() -> Iterator[None]:
    """Holds back one SIGINT, so that no step is torn in two. A second gets through at once."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    held: list[FrameType | None] = []

    def hold(number: int, frame: FrameType | None) -> None:
        if held:
            handler(number, held.pop())
        else:
            held.append(frame)

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(signal.SIGINT, held.pop())
