"""JSON, server-sent events and errors, as OpenAI and Anthropic write them."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable
from http import HTTPStatus
from typing import Any

from starlette.responses import Response, StreamingResponse

from jax_engine.serving.core.failures import CONTEXT_LENGTH_EXCEEDED, RequestError
from jax_engine.serving.core.service import Service

Json = dict[str, Any]
# In ASCII, so that not even a lone surrogate in a name can fail to encode.
encode = json.JSONEncoder(separators=(",", ":")).encode
_ERROR_TYPES = {
    HTTPStatus.UNAUTHORIZED: "authentication_error",
    HTTPStatus.TOO_MANY_REQUESTS: "rate_limit_error",
}
_ANTHROPIC_ERROR_TYPES = _ERROR_TYPES | {
    HTTPStatus.NOT_FOUND: "not_found_error",
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: "request_too_large",
    HTTPStatus.INTERNAL_SERVER_ERROR: "api_error",
    HTTPStatus.SERVICE_UNAVAILABLE: "overloaded_error",
}
_ERROR_HEADERS = {
    HTTPStatus.UNAUTHORIZED: {"WWW-Authenticate": "Bearer"},
    HTTPStatus.TOO_MANY_REQUESTS: {"Retry-After": "1"},
}


async def json_response(build: Callable[[], Json]) -> Response:
    """Builds it on a thread, a list's items one by one, because the encoder holds the GIL."""

    def by_item(value: Any) -> str:
        return f"[{','.join(map(encode, value))}]" if isinstance(value, list) else encode(value)

    def work() -> str:
        return "{" + ",".join(f'"{key}":{by_item(value)}' for key, value in build().items()) + "}"

    return Response(await asyncio.to_thread(work), media_type="application/json")


def chunk_stream(service: Service, chunks: AsyncIterator[Json]) -> Response:
    """The stream of OpenAI's completions."""

    async def lines() -> AsyncIterator[str]:
        try:
            async for chunk in chunks:
                yield f"data: {encode(chunk)}\n\n"
        except Exception as error:  # The status has been sent, so it goes as an event.
            yield f"data: {encode(_openai_error(service.report(error)))}\n\n"
        yield "data: [DONE]\n\n"

    return _streaming(lines())


def event_stream(
    service: Service,
    batches: AsyncIterator[list[Json]],
    on_failure: Callable[[RequestError], list[Json]],
) -> Response:
    """Events that are named by their type. Each batch is one write."""

    def text(events: list[Json]) -> str:
        return "".join([f"event: {each['type']}\ndata: {encode(each)}\n\n" for each in events])

    async def lines() -> AsyncIterator[str]:
        try:
            async for events in batches:
                if events:
                    yield text(events)
        except Exception as error:
            yield text(on_failure(service.report(error)))

    return _streaming(lines())


def error_response(failure: RequestError, path: str) -> Response:
    body = anthropic_error(failure) if path.startswith("/v1/messages") else _openai_error(failure)
    headers = _ERROR_HEADERS.get(failure.status)
    return Response(encode(body), failure.status, headers, "application/json")


def anthropic_error(failure: RequestError) -> Json:
    kind = _ANTHROPIC_ERROR_TYPES.get(failure.status, "invalid_request_error")
    # Anthropic's clients know it by these words.
    start = "prompt is too long: " * (failure.code == CONTEXT_LENGTH_EXCEEDED)
    return {"type": "error", "error": {"type": kind, "message": f"{start}{failure}"}}


def _openai_error(failure: RequestError) -> Json:
    usual = "invalid_request_error" if failure.status < 500 else "server_error"
    kind = _ERROR_TYPES.get(failure.status, usual)
    details = {"param": failure.param, "code": failure.code}
    return {"error": {"message": str(failure), "type": kind, **details}}


def _streaming(lines: AsyncIterator[str]) -> Response:
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(lines, media_type="text/event-stream", headers=headers)
