"""Reads a caller's iterator without letting it block the engine's thread."""

import queue
import threading
from collections.abc import Iterable
from typing import Any, Self

from jax_engine.errors import JaxEngineError, first_line


class DeadlineIterator:
    """Gets each item on another thread, with a timeout. Leaving `with` ends any wait."""

    def __init__(self, source: Iterable[Any], seconds: float | None) -> None:
        self._source, self._seconds = source, seconds
        self._demands = queue.SimpleQueue[bool]()
        self._results = queue.SimpleQueue[tuple[Any, BaseException | None]]()

    def __enter__(self) -> Self:
        threading.Thread(target=self._produce, name="jax-engine-weights", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._demands.put(False)
        self._results.put((None, JaxEngineError("the update was cancelled")))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        self._demands.put(True)
        try:
            item, error = self._results.get(timeout=self._seconds)
        except queue.Empty:
            cause = f"the new weights' iterator gave nothing for step_timeout ({self._seconds:g} s)"
            raise JaxEngineError(cause) from None
        if error is None:
            return item
        if isinstance(error, Exception):
            raise error
        # Such as CancelledError or SystemExit, which would end the engine's thread.
        raise JaxEngineError(f"the new weights' iterator raised {first_line(error)}") from error

    def _produce(self) -> None:
        items = None
        while self._demands.get():
            try:
                items = iter(self._source) if items is None else items
                self._results.put((next(items), None))
            except BaseException as error:
                self._results.put((None, error))
