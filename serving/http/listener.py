"""Runs uvicorn on the process's event loop."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import AsyncIterator

import h11
import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from jax_engine import JaxEngineError
from jax_engine.serving.core.service import Service
from jax_engine.serving.http.app import make_app

# Google's load balancers reuse a connection for up to 600 seconds, and fail if it has closed.
_KEEP_ALIVE_SECONDS = 620
_FLUSH_SECONDS = 1


class _Server(uvicorn.Server):
    """A uvicorn server that leaves the signals to its caller."""

    capture_signals = staticmethod(contextlib.nullcontext)  # type: ignore[assignment]


def _protocol_with_timeout(seconds: float) -> type[H11Protocol]:
    class Protocol(H11Protocol):
        """Adds timeouts: uvicorn would wait forever for headers, or for a refused body's end."""

        _deadline: asyncio.TimerHandle | None = None

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self._set_deadline()

        def data_received(self, data: bytes) -> None:
            super().data_received(data)
            if self.cycle is not None and not self.cycle.response_complete:
                self._clear_deadline()
            else:
                self._set_deadline()

        def on_response_complete(self) -> None:
            if self.conn.their_state is h11.SEND_BODY:
                self._set_deadline()
            super().on_response_complete()

        def connection_lost(self, exc: Exception | None) -> None:
            self._clear_deadline()
            super().connection_lost(exc)

        def _set_deadline(self) -> None:
            self._deadline = self._deadline or self.loop.call_later(seconds, self.transport.close)

        def _clear_deadline(self) -> None:
            if self._deadline is not None:
                self._deadline.cancel()
            self._deadline = None

    return Protocol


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
        http=_protocol_with_timeout(options.client_timeout),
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
