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


class SplitExecutor:
    """Two thread pools. Slow work runs on one thread, so it never delays the quick work."""

    def __init__(self, count: int, name: str, *, niceness: int) -> None:
        self._quick = background_threads(count, name, niceness=niceness)
        self._slow = background_threads(1, f"{name}-slow", niceness=10)

    def submit(self, work: Callable[[], T], *, is_slow: bool) -> Future[T]:
        return (self._slow if is_slow else self._quick).submit(work)

    def close(self) -> None:
        for threads in (self._quick, self._slow):
            threads.shutdown(wait=False)


def is_large(inputs: object) -> bool:
    """Large inputs are processed one at a time, which also bounds their memory."""
    return _size_of(inputs) > _LARGE


def _size_of(value: object, depth: int = 5) -> int:
    """A quick estimate, in characters, token ids or items."""
    if isinstance(value, str | bytes):
        return len(value) + _size_of(getattr(value, "images", ()))
    if hasattr(value, "getexif"):  # A PIL image.
        return _LARGE + 1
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
