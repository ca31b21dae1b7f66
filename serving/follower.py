"""`serve` on a rank other than 0. It opens no port but that of the probes."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING

from jax_engine import EngineDeadError
from jax_engine.serving.core.failures import logger
from jax_engine.serving.core.options import ServerOptions
from jax_engine.serving.core.waiting import first_of, in_background
from jax_engine.serving.grpc import listener as rpc

if TYPE_CHECKING:
    from jax_engine import LLM

_LEADERS_EXIT_SECONDS = 10


class FollowerServer:
    def __init__(self, options: ServerOptions, load: Callable[[], "LLM"]) -> None:
        self._options, self._load = options, load
        self._stopping, self._hurried = asyncio.Event(), asyncio.Event()
        self._has_loaded = False

    def stop(self) -> None:
        """The leader needs this rank for its own drain, so only a second call ends it early."""
        (self._hurried if self._stopping.is_set() else self._stopping).set()

    async def run(self) -> bool:
        """Returns whether it got as far as following."""
        options, health = self._options, rpc.Health()
        await health.set(is_ready=False, is_alive=True)
        async with contextlib.AsyncExitStack() as stack:
            if options.probe_port is not None:
                probes = rpc.listen_for_probes(options.host, options.probe_port, health)
                place = rpc.address_of(options.host, await stack.enter_async_context(probes))
                logger.info("jax-engine: listening for probes on %s", place)
            await first_of(self._follow(health), self._give_up())
        return self._has_loaded

    async def _follow(self, health: rpc.Health) -> None:
        llm = await in_background(self._load)
        self._has_loaded = True
        await health.set(is_ready=True, is_alive=True)
        logger.info("jax-engine: following rank 0")
        await in_background(llm.close)

    async def _give_up(self) -> None:
        await self._stopping.wait()
        if self._has_loaded:
            patience = self._options.drain_timeout + _LEADERS_EXIT_SECONDS
            await first_of(self._hurried.wait(), asyncio.sleep(patience))
            raise EngineDeadError("this rank was told to stop, and rank 0 did not")
