"""Waits that can be given up."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


async def first_of(*rivals: Coroutine[Any, Any, object]) -> None:
    """Runs them until one ends, cancels the others, and raises what that one raised."""
    tasks = [asyncio.create_task(each) for each in rivals]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
    for task in done:
        task.result()


async def in_background(work: Callable[[], T]) -> T:
    """Like `asyncio.to_thread`, but nothing waits for the thread once this is cancelled."""
    result: concurrent.futures.Future[T] = concurrent.futures.Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(result)
