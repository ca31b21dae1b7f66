"""What every gRPC call passes through: the key, a ticket, and the errors' status codes."""

import asyncio
import contextlib
import inspect
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Any

import grpc
from google.protobuf import message_factory
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError, Message

from jax_engine.serving.server.failures import RequestError, invalid
from jax_engine.serving.server.service import Service

Context = grpc.aio.ServicerContext[Any, Any]

_OPEN_METHODS = ("/grpc.health.v1.Health/", "/vllm.grpc.engine.VllmEngine/HealthCheck")
_CODES = {
    HTTPStatus.BAD_REQUEST: grpc.StatusCode.INVALID_ARGUMENT,
    HTTPStatus.UNAUTHORIZED: grpc.StatusCode.UNAUTHENTICATED,
    HTTPStatus.REQUEST_TIMEOUT: grpc.StatusCode.DEADLINE_EXCEEDED,
    HTTPStatus.CONFLICT: grpc.StatusCode.ABORTED,
    HTTPStatus.PRECONDITION_FAILED: grpc.StatusCode.FAILED_PRECONDITION,
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: grpc.StatusCode.RESOURCE_EXHAUSTED,
    HTTPStatus.TOO_MANY_REQUESTS: grpc.StatusCode.RESOURCE_EXHAUSTED,
    HTTPStatus.NOT_IMPLEMENTED: grpc.StatusCode.UNIMPLEMENTED,
    HTTPStatus.SERVICE_UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
}


class KeyCheck(grpc.aio.ServerInterceptor):
    def __init__(self, service: Service) -> None:
        self._service = service

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: Any,
    ) -> Any:
        try:
            if not handler_call_details.method.startswith(_OPEN_METHODS):
                metadata = dict(handler_call_details.invocation_metadata or ())
                self._service.authenticate(metadata.get("authorization", "").encode())
        except RequestError as error:
            failure = error

            async def refuse(_: object, context: Context) -> None:
                await _fail(self._service, context, failure)

            # On the wire a method of any kind is a stream each way.
            return grpc.stream_stream_rpc_method_handler(refuse)
        return await continuation(handler_call_details)


def add_service(
    server: grpc.aio.Server, service: Service, descriptor: ServiceDescriptor, methods: object
) -> None:
    """Each method takes the request, and a `ticket` if it puts the engine to work."""
    handlers = {
        each.name: _handler(service, each, method)
        for each in descriptor.methods
        if (method := getattr(methods, each.name, None))  # The others are UNIMPLEMENTED.
    }
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler(descriptor.full_name, handlers)]
    )


def set_fields(message: Message) -> dict[str, Any]:
    """The fields that were sent, as plain Python values."""

    def plain(value: Any) -> Any:
        if isinstance(value, Message):
            return set_fields(value)
        if isinstance(value, str | bytes | int | float):
            return value
        return dict(value) if hasattr(value, "keys") else list(value)

    return {field.name: plain(value) for field, value in message.ListFields()}


def _handler(service: Service, descriptor: MethodDescriptor, method: Callable[..., Any]) -> Any:
    request_type = message_factory.GetMessageClass(descriptor.input_type)
    needs_ticket = "ticket" in inspect.signature(method).parameters

    async def handle(data: bytes, context: Context) -> bytes | None:
        try:
            with service.admit() if needs_ticket else contextlib.nullcontext() as ticket:
                result = method(request_type.FromString(data), *([ticket] if ticket else []))
                if not descriptor.server_streaming:
                    return (await result).SerializeToString()
                async with contextlib.aclosing(result):
                    async for response in result:
                        await _write(service, context, response)
        except DecodeError:
            await _fail(
                service, context, invalid(f"the request is no {descriptor.input_type.name}")
            )
        except Exception as error:
            await _fail(service, context, error)
        return None

    if descriptor.server_streaming:
        return grpc.unary_stream_rpc_method_handler(handle)
    return grpc.unary_unary_rpc_method_handler(handle)


async def _write(service: Service, context: Context, response: Message) -> None:
    patience = service.options.client_timeout
    try:
        async with asyncio.timeout(patience):
            await context.write(response.SerializeToString())
    except TimeoutError:
        cause = f"the client read nothing for {patience:g} seconds (--client-timeout)"
        raise RequestError(HTTPStatus.REQUEST_TIMEOUT, None, cause) from None
    except grpc.aio.BaseError:  # The client left during the write.
        raise asyncio.CancelledError from None


async def _fail(service: Service, context: Context, error: Exception) -> None:
    failure = service.report(error)
    await context.abort(_CODES.get(failure.status, grpc.StatusCode.INTERNAL), str(failure))
