"""The server's lifecycle: listen, load, serve, and then drain or fail."""

import asyncio
import concurrent.futures
import contextlib
import ctypes
import gc
import threading
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import TYPE_CHECKING, Any, TypeVar

import jinja2

from jax_engine import EngineDeadError, InvalidInputError
from jax_engine.serving.core import logs
from jax_engine.serving.core.failures import logger
from jax_engine.serving.core.options import ServerOptions
from jax_engine.serving.core.service import Service
from jax_engine.serving.grpc import listener as rpc
from jax_engine.serving.http import listener as rest

if TYPE_CHECKING:
    from jax_engine import LLM, AsyncLLM

T = TypeVar("T")

_HEALTH_SECONDS = 0.05
_TRIM_SECONDS = 10
# For the open requests to hear why they failed, and for a probe to see it.
_LAST_WORDS_SECONDS = 1
_LEADERS_EXIT_SECONDS = 10


class BaseServer:
    """What the server has on every rank: its ports, its health service and its stop signals."""

    def __init__(self, options: ServerOptions) -> None:
        self.ports: dict[str, int] = {}
        self._options, self._health = options, rpc.Health()
        self._stopping, self._hurried = asyncio.Event(), asyncio.Event()

    def stop(self) -> None:
        """Drains. A second call cuts the drain short."""
        (self._hurried if self._stopping.is_set() else self._stopping).set()

    @contextlib.asynccontextmanager
    async def _listening(self, **listeners: rpc.Listener) -> AsyncIterator[None]:
        host, probe_port = self._options.host, self._options.probe_port
        await self._health.set(is_ready=False, is_alive=True)
        if probe_port is not None:
            listeners["probes"] = rpc.listen_for_probes(host, probe_port, self._health)
        async with contextlib.AsyncExitStack() as stack:
            for name, listener in listeners.items():
                self.ports[name] = await stack.enter_async_context(listener)
            if places := [f"{k} on {rpc.address_of(host, v)}" for k, v in self.ports.items()]:
                logger.info("jax-engine: listening for %s", ", ".join(places))
            yield


class Server(BaseServer):
    """`serve` on rank 0, or on a single host."""

    def __init__(self, service: Service, load: Callable[[], "AsyncLLM"]) -> None:
        super().__init__(service.options)
        self._service, self._load = service, load

    async def run(self) -> bool:
        """Returns whether it got as far as serving. Raises if the engine fails to load, or dies."""
        service, health = self._service, self._health
        async with self._listening(http=rest.listen(service), grpc=rpc.listen(service, health)):
            try:
                await _first_of(self._serve(), self._drain(), _free_memory(service))
            except Exception as error:
                service.why_not_ready = str(error)
                await health.set(is_ready=False, is_alive=False)
                if service.is_open:
                    await asyncio.sleep(_LAST_WORDS_SECONDS)
                raise
        return service.is_open

    async def _serve(self) -> None:
        llm = await _in_background(self._load)
        logs.log_engine(llm)
        await self._check_template(llm)
        await self._service.adapters.load_given(llm)
        self._service.why_not_ready = "the model is warming up"
        await llm.warmup()
        gc.freeze()  # Or a large request's objects would make the collector walk all of JAX's.
        self._service.open(llm)
        await self._health.set(is_ready=True, is_alive=True)
        if "generate" in llm.supported_tasks:
            logger.info("jax-engine: %s", self._service.parsers)
        logger.info("jax-engine: ready")
        await _first_of(_watch_health(llm), logs.watch_load(self._service))

    async def _drain(self) -> None:
        service = self._service
        await self._stopping.wait()
        if not service.is_open:
            return
        service.why_not_ready = "the server is shutting down"
        await self._health.set(is_ready=False, is_alive=True)
        logger.info("jax-engine: draining %d open requests", len(service.handles))
        timeout = asyncio.sleep(service.options.drain_timeout)
        await _first_of(service.is_idle.wait(), self._hurried.wait(), timeout)
        for handle in service.handles:
            handle.interrupt("the server shut down before the request was done")
        await _first_of(service.is_idle.wait(), asyncio.sleep(_LAST_WORDS_SECONDS))

    async def _check_template(self, llm: "AsyncLLM") -> None:
        if (template := self._options.chat_template) is None:
            return
        try:
            await llm.render_chat([{"role": "user", "content": "Hello"}], chat_template=template)
        except InvalidInputError as error:  # A valid template may refuse this conversation.
            if isinstance(error.__cause__, jinja2.TemplateSyntaxError):
                raise InvalidInputError(
                    f"--chat-template is wrong at line {error.__cause__.lineno}: "
                    f"{error.__cause__.message}"
                ) from None


class FollowerServer(BaseServer):
    """`serve` on a rank other than 0. It opens only the probe port."""

    def __init__(self, options: ServerOptions, load: Callable[[], "LLM"]) -> None:
        super().__init__(options)
        self._load, self._has_loaded = load, False

    async def run(self) -> bool:
        """Returns whether it got as far as following."""
        async with self._listening():
            await _first_of(self._follow(), self._give_up())
        return self._has_loaded

    async def _follow(self) -> None:
        llm = await _in_background(self._load)
        self._has_loaded = True
        await self._health.set(is_ready=True, is_alive=True)
        logger.info("jax-engine: following rank 0")
        await _in_background(llm.close)

    async def _give_up(self) -> None:
        """Rank 0 needs this rank while it drains, so one `stop` does not end it at once."""
        await self._stopping.wait()
        if self._has_loaded:
            timeout = self._options.drain_timeout + _LEADERS_EXIT_SECONDS
            await _first_of(self._hurried.wait(), asyncio.sleep(timeout))
            raise EngineDeadError("this rank was told to stop, and rank 0 did not")


async def _watch_health(llm: "AsyncLLM") -> None:
    while True:
        await asyncio.sleep(_HEALTH_SECONDS)
        await llm.check_health()


async def _free_memory(service: Service) -> None:
    """glibc keeps what a thread has freed, which after a large request is hundreds of MiB."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    while True:
        await asyncio.sleep(_TRIM_SECONDS)
        service.responses.expire()
        if trim is not None:
            await asyncio.to_thread(trim, 0)


async def _first_of(*coroutines: Coroutine[Any, Any, object]) -> None:
    """Runs them until one ends, cancels the others, and raises what that one raised."""
    tasks = [asyncio.create_task(each) for each in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
    for task in done:
        task.result()


async def _in_background(work: Callable[[], T]) -> T:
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
