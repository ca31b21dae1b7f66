"""Runs the gRPC servers."""

import contextlib
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from jax_engine import JaxEngineError
from jax_engine.serving.core.options import ServerOptions
from jax_engine.serving.core.service import Service
from jax_engine.serving.grpc import inference, vllm_engine
from jax_engine.serving.grpc.methods import AuthInterceptor, add_service

Listener = contextlib.AbstractAsyncContextManager[int]  # Yields the port.

LIVENESS = "liveness"
_SERVICES = (inference.DESCRIPTOR.full_name, vllm_engine.DESCRIPTOR.full_name)
_FLUSH_SECONDS = 1
_PROBE_BYTES = 4096
_SETTINGS = [
    ("grpc.so_reuseport", 0),  # Or a second server would silently take half of the calls.
    # Routers ping idle connections often.
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_ping_strikes", 0),
]


class Health:
    """The standard health service. Every name reports readiness, except "liveness"."""

    def __init__(self) -> None:
        self.servicer: Any = health.aio.HealthServicer()

    async def set(self, *, is_ready: bool, is_alive: bool) -> None:
        states = health_pb2.HealthCheckResponse
        for name in ("", *_SERVICES, LIVENESS):
            is_well = is_alive if name == LIVENESS else is_ready
            await self.servicer.set(name, states.SERVING if is_well else states.NOT_SERVING)


def listen(service: Service, status: Health) -> Listener:
    options = service.options
    server = grpc.aio.server(
        interceptors=[AuthInterceptor(service)],
        options=[
            *_SETTINGS,
            ("grpc.max_receive_message_length", options.max_body_bytes),
            ("grpc.server_handshake_timeout_ms", int(1000 * min(options.client_timeout, 3600))),
        ],
    )
    add_service(server, service, inference.DESCRIPTOR, inference.Inference(service))
    add_service(server, service, vllm_engine.DESCRIPTOR, vllm_engine.VllmEngine(service))
    reflection.enable_server_reflection(
        [*_SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME], server
    )
    return _running(server, status, options.host, options.grpc_port, _credentials(options))


def listen_for_probes(host: str, port: int, status: Health) -> Listener:
    """Kubernetes' gRPC probes cannot speak TLS."""
    settings = [*_SETTINGS, ("grpc.max_receive_message_length", _PROBE_BYTES)]
    return _running(grpc.aio.server(options=settings), status, host, port, None)


def address_of(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


@contextlib.asynccontextmanager
async def _running(
    server: grpc.aio.Server,
    status: Health,
    host: str,
    port: int,
    credentials: grpc.ServerCredentials | None,
) -> AsyncIterator[int]:
    health_pb2_grpc.add_HealthServicer_to_server(status.servicer, server)
    address = address_of(host, port)
    try:
        if credentials is None:
            port = server.add_insecure_port(address)
        else:
            port = server.add_secure_port(address, credentials)
    except RuntimeError:
        raise JaxEngineError(f"cannot listen on {address} for gRPC: is the port in use?") from None
    await server.start()
    try:
        yield port
    finally:
        await server.stop(_FLUSH_SECONDS)


def _credentials(options: ServerOptions) -> grpc.ServerCredentials | None:
    if options.ssl_certfile is None:
        return None
    chain = Path(options.ssl_certfile).read_bytes()
    key = chain if options.ssl_keyfile is None else Path(options.ssl_keyfile).read_bytes()
    return grpc.ssl_server_credentials([(key, chain)])
