"""Runs uvicorn on the process's event loop."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import AsyncIterator

import uvicorn

from jax_engine import JaxEngineError
from jax_engine.serving.rest.app import make_app
from jax_engine.serving.server.service import Service

# Google's load balancers reuse a connection for up to 600 seconds, and fail if it has closed.
_KEEP_ALIVE_SECONDS = 620
_FLUSH_SECONDS = 1


class _Server(uvicorn.Server):
    capture_signals = staticmethod(contextlib.nullcontext)  # type: ignore[assignment]


@contextlib.asynccontextmanager
async def listen(service: Service) -> AsyncIterator[int]:
    """Yields the port."""
    options = service.options
    try:
        family, *_, address = socket.getaddrinfo(options.host, options.port)[0]
        both = options.host == "::" and socket.has_dualstack_ipv6()
        bound = socket.create_server(address, family=family, backlog=2048, dualstack_ipv6=both)
    except OSError as error:
        raise JaxEngineError(
            f"cannot listen on {options.host} at --port {options.port}: {error.strerror}"
        ) from None
    bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it.
    config = uvicorn.Config(
        make_app(service),
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_FLUSH_SECONDS,
        ssl_certfile=options.ssl_certfile,
        ssl_keyfile=options.ssl_keyfile,
    )
    logging.getLogger("uvicorn.error").addFilter(_is_not_about_a_dropped_client)
    server = _Server(config)
    running = asyncio.create_task(server.serve([bound]))
    try:
        yield bound.getsockname()[1]
    finally:
        server.should_exit = True
        await running


def _is_not_about_a_dropped_client(record: logging.LogRecord) -> bool:
    return "without completing response" not in record.getMessage()
