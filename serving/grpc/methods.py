"""What every gRPC call passes through: the key, a handle, and the errors' status codes."""

import asyncio
import contextlib
import inspect
from collections.abc import Awaitable, Callable, Iterable
from http import HTTPStatus
from typing import Any

import grpc
from google.protobuf import message_factory
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError, Message

from jax_engine.serving.core import limits
from jax_engine.serving.core.failures import CONTEXT_LENGTH_EXCEEDED, RequestError, invalid
from jax_engine.serving.core.service import Service

Context = grpc.aio.ServicerContext[Any, Any]

_OPEN_METHODS = ("/grpc.health.v1.Health/", "/vllm.grpc.engine.VllmEngine/HealthCheck")
_VALUES_IN_A_MESSAGE = 15  # An empty message takes the memory of this many values.
_CODES = {
    HTTPStatus.BAD_REQUEST: grpc.StatusCode.INVALID_ARGUMENT,
    HTTPStatus.UNAUTHORIZED: grpc.StatusCode.UNAUTHENTICATED,
    HTTPStatus.NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    HTTPStatus.REQUEST_TIMEOUT: grpc.StatusCode.DEADLINE_EXCEEDED,
    HTTPStatus.CONFLICT: grpc.StatusCode.ABORTED,
    HTTPStatus.PRECONDITION_FAILED: grpc.StatusCode.FAILED_PRECONDITION,
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: grpc.StatusCode.RESOURCE_EXHAUSTED,
    HTTPStatus.TOO_MANY_REQUESTS: grpc.StatusCode.RESOURCE_EXHAUSTED,
    HTTPStatus.NOT_IMPLEMENTED: grpc.StatusCode.UNIMPLEMENTED,
    HTTPStatus.SERVICE_UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
}


class AuthInterceptor(grpc.aio.ServerInterceptor):
    """Refuses a call without a valid API key before its request is read."""

    def __init__(self, service: Service) -> None:
        self._service = service

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: Any,
    ) -> Any:
        try:
            if not handler_call_details.method.startswith(_OPEN_METHODS):
                _tenant(self._service, handler_call_details.invocation_metadata)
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
    """Each method takes the request, and may take its `tenant`, or a `handle` for the engine."""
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
    takes = inspect.signature(method).parameters

    async def call(data: bytes, context: Context, stack: contextlib.ExitStack) -> Any:
        if not takes:
            return method()
        tenant = _tenant(service, context.invocation_metadata())
        if "handle" not in takes:
            return method(_parse(request_type, data), *[tenant] * ("tenant" in takes))
        handle = stack.enter_context(service.admit(tenant))
        handle.claim_bytes(len(data))
        return method(await handle.prepare(lambda: _parse(request_type, data)), handle)

    async def behaviour(data: bytes, context: Context) -> bytes | None:
        try:
            with contextlib.ExitStack() as stack:
                result = await call(data, context, stack)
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
        return grpc.unary_stream_rpc_method_handler(behaviour)
    # As a stream, the request of a method that takes none is never read.
    return (grpc.unary_unary_rpc_method_handler if takes else grpc.stream_unary_rpc_method_handler)(
        behaviour
    )


def _tenant(service: Service, metadata: Iterable[Any] | None) -> int:
    return service.authenticate(dict(metadata or ()))


def _parse(kind: type[Message], data: bytes) -> Message:
    """Checks the sizes of the lists before any is converted to Python objects."""
    request = kind.FromString(data)
    unseen, count = [request], 0
    while unseen:
        fields = unseen.pop().ListFields()
        limits.check_entries({field.name: value for field, value in fields})
        for field, value in fields:
            is_list = not isinstance(value, Message | str | bytes | int | float)
            limits.check_values(count := count + (len(value) if is_list else 1))
            if isinstance(value, Message):
                unseen.append(value)
            elif field.message_type is not None and not hasattr(value, "keys"):
                limits.check_values(count := count + _VALUES_IN_A_MESSAGE * len(value))
                unseen += value
    return request


async def _write(service: Service, context: Context, response: Message) -> None:
    timeout = service.options.client_timeout
    try:
        async with asyncio.timeout(timeout):
            await context.write(response.SerializeToString())
    except TimeoutError:
        cause = f"the client read nothing for {timeout:g} seconds (--client-timeout)"
        raise RequestError(HTTPStatus.REQUEST_TIMEOUT, None, cause) from None
    except grpc.aio.BaseError:  # The client left during the write.
        raise asyncio.CancelledError from None


async def _fail(service: Service, context: Context, error: Exception) -> None:
    failure = service.report(error)
    code = _CODES.get(failure.status, grpc.StatusCode.INTERNAL)
    if failure.code == CONTEXT_LENGTH_EXCEEDED:
        code = grpc.StatusCode.RESOURCE_EXHAUSTED
    await context.abort(code, str(failure))
