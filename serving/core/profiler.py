"""Starts and stops JAX's profiler, for both protocols."""

import asyncio
from http import HTTPStatus
from pathlib import Path

from jax_engine.serving.core.failures import RequestError, logger


class Profiler:
    """There is one trace at a time, and it goes to the folder that the operator has named."""

    def __init__(self, folder: str | None) -> None:
        self._folder, self._is_running = folder, False
        self._lock = asyncio.Lock()

    async def set_running(self, is_running: bool) -> None:
        if self._folder is None:
            raise RequestError(HTTPStatus.NOT_IMPLEMENTED, None, "profiling needs --profiler-dir")
        # A client that leaves must not leave the state unknown.
        await asyncio.shield(self._change(Path(self._folder).expanduser(), is_running))

    async def _change(self, folder: Path, is_running: bool) -> None:
        import jax.profiler

        async with self._lock:
            if is_running == self._is_running:
                state = "running already" if is_running else "not running"
                raise RequestError(HTTPStatus.CONFLICT, None, f"the profiler is {state}")
            if is_running:
                options = jax.profiler.ProfileOptions()
                options.python_tracer_level = 0  # It would slow the steps that it measures.
                await asyncio.to_thread(jax.profiler.start_trace, folder, profiler_options=options)
            else:
                await asyncio.to_thread(jax.profiler.stop_trace)
                logger.info("jax-engine: the trace is in %s", folder)
            self._is_running = is_running
