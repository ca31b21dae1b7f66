"""A server's life: it listens, loads, serves, and then drains or dies."""

import asyncio
import contextlib
import gc
from collections.abc import Callable
from typing import TYPE_CHECKING

import jinja2

from jax_engine import InvalidInputError
from jax_engine.serving.core.failures import logger
from jax_engine.serving.core.service import Service
from jax_engine.serving.core.waiting import first_of, in_background
from jax_engine.serving.grpc import listener as rpc
from jax_engine.serving.http import listener as rest

if TYPE_CHECKING:
    from jax_engine import AsyncLLM

_HEALTH_SECONDS = 0.05
# For the open requests to hear why they failed, and for a probe to see it.
_LAST_WORDS_SECONDS = 1


class Server:
    def __init__(self, service: Service, load: Callable[[], "AsyncLLM"]) -> None:
        self.ports: dict[str, int] = {}
        self._service, self._load = service, load
        self._stopping, self._hurried = asyncio.Event(), asyncio.Event()

    def stop(self) -> None:
        """Drains. A second call cuts the drain short."""
        (self._hurried if self._stopping.is_set() else self._stopping).set()

    async def run(self) -> bool:
        """Returns whether it got as far as serving. Raises if the engine fails to load, or dies."""
        service, options, health = self._service, self._service.options, rpc.Health()
        await health.set(is_ready=False, is_alive=True)
        listeners = {"http": rest.listen(service), "grpc": rpc.listen(service, health)}
        if options.probe_port is not None:
            listeners["probes"] = rpc.listen_for_probes(options.host, options.probe_port, health)
        async with contextlib.AsyncExitStack() as stack:
            for name, listener in listeners.items():
                self.ports[name] = await stack.enter_async_context(listener)
            places = (f"{k} on {rpc.address_of(options.host, v)}" for k, v in self.ports.items())
            logger.info("jax-engine: listening for %s", ", ".join(places))
            try:
                await first_of(self._serve(health), self._drain(health))
            except Exception as error:
                service.why_not_ready = str(error)
                await health.set(is_ready=False, is_alive=False)
                if service.is_open:
                    await asyncio.sleep(_LAST_WORDS_SECONDS)
                raise
        return service.is_open

    async def _serve(self, health: rpc.Health) -> None:
        llm = await in_background(self._load)
        await self._check_template(llm)
        self._service.why_not_ready = "the model is warming up"
        await llm.warmup()
        gc.freeze()  # Or a large request's objects would make the collector walk all of JAX's.
        self._service.open(llm)
        await health.set(is_ready=True, is_alive=True)
        logger.info("jax-engine: ready")
        while True:
            await asyncio.sleep(_HEALTH_SECONDS)
            await llm.check_health()

    async def _drain(self, health: rpc.Health) -> None:
        service = self._service
        await self._stopping.wait()
        if not service.is_open:
            return
        service.why_not_ready = "the server is shutting down"
        await health.set(is_ready=False, is_alive=True)
        logger.info("jax-engine: draining %d open requests", len(service.handles))
        timeout = asyncio.sleep(service.options.drain_timeout)
        await first_of(service.is_idle.wait(), self._hurried.wait(), timeout)
        for handle in service.handles:
            handle.interrupt("the server shut down before the request was done")
        await first_of(service.is_idle.wait(), asyncio.sleep(_LAST_WORDS_SECONDS))

    async def _check_template(self, llm: "AsyncLLM") -> None:
        if (template := self._service.options.chat_template) is None:
            return
        try:
            await llm.render_chat([{"role": "user", "content": "Hello"}], chat_template=template)
        except InvalidInputError as error:  # A sound template may refuse this conversation.
            if isinstance(error.__cause__, jinja2.TemplateSyntaxError):
                raise InvalidInputError(
                    f"--chat-template is wrong at line {error.__cause__.lineno}: "
                    f"{error.__cause__.message}"
                ) from None
