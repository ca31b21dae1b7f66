"""Threads for work that must not slow the engine's thread."""

import contextlib
import dataclasses
import os
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
# An input with more characters, token ids or items than this takes a while to prepare.
_LARGE, _MANY = 100_000, 512


class InputThreads:
    """Threads that process inputs. Large ones run one at a time, and never delay small ones."""

    def __init__(self) -> None:
        self._small = background_threads(16, "prepare", niceness=0)
        self._large = background_threads(1, "prepare-large", niceness=10)

    def submit(self, work: Callable[[], T], given: object) -> Future[T]:
        return (self._large if _size_of(given) > _LARGE else self._small).submit(work)

    def close(self) -> None:
        for threads in (self._small, self._large):
            threads.shutdown(wait=False)


def _size_of(value: object, depth: int = 5) -> int:
    """A quick estimate, in characters, token ids or items."""
    if isinstance(value, str):
        return len(value)
    if isinstance(value, Mapping) and len(value) > _MANY:
        return 10 * len(value)
    value = vars(value) if dataclasses.is_dataclass(value) else value
    items = list(value.values()) if isinstance(value, Mapping) else value
    if not isinstance(items, list | tuple):
        return 1
    if not (items and depth) or (isinstance(items[0], int) and items is value):
        return len(items)
    return _LARGE + 1 if len(items) > _MANY else sum(_size_of(each, depth - 1) for each in items)


def background_threads(count: int, name: str, *, niceness: int) -> ThreadPoolExecutor:
    def lower_priority() -> None:
        if sys.platform == "linux":  # Elsewhere it would apply to the whole process.
            with contextlib.suppress(OSError):
                os.nice(niceness)

    return ThreadPoolExecutor(count, f"jax-engine-{name}", lower_priority)
