"""JSON, server-sent events and errors, as OpenAI writes them."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable
from http import HTTPStatus
from typing import Any

from starlette.responses import Response, StreamingResponse

from jax_engine.serving.core.failures import RequestError
from jax_engine.serving.core.service import Service

Json = dict[str, Any]
# In ASCII, so that not even a lone surrogate in a name can fail to encode.
_encode = json.JSONEncoder(separators=(",", ":")).encode
_ERROR_TYPES = {
    HTTPStatus.UNAUTHORIZED: "authentication_error",
    HTTPStatus.TOO_MANY_REQUESTS: "rate_limit_error",
}
_ERROR_HEADERS = {
    HTTPStatus.UNAUTHORIZED: {"WWW-Authenticate": "Bearer"},
    HTTPStatus.TOO_MANY_REQUESTS: {"Retry-After": "1"},
}


async def json_response(build: Callable[[], Json]) -> Response:
    """Builds it on a thread, a list's items one by one, because the encoder holds the GIL."""

    def encode(value: Any) -> str:
        return f"[{','.join(map(_encode, value))}]" if isinstance(value, list) else _encode(value)

    def work() -> str:
        return "{" + ",".join(f'"{key}":{encode(value)}' for key, value in build().items()) + "}"

    return Response(await asyncio.to_thread(work), media_type="application/json")


def event_response(service: Service, events: AsyncIterator[Json]) -> Response:
    async def lines() -> AsyncIterator[str]:
        try:
            async for event in events:
                yield f"data: {_encode(event)}\n\n"
        except Exception as error:  # The status has been sent, so it goes as an event.
            yield f"data: {_encode(_error_body(service.report(error)))}\n\n"
        yield "data: [DONE]\n\n"

    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(lines(), media_type="text/event-stream", headers=headers)


def error_response(failure: RequestError) -> Response:
    headers = _ERROR_HEADERS.get(failure.status)
    return Response(_encode(_error_body(failure)), failure.status, headers, "application/json")


def _error_body(failure: RequestError) -> Json:
    usual = "invalid_request_error" if failure.status < 500 else "server_error"
    kind = _ERROR_TYPES.get(failure.status, usual)
    return {
        "error": {
            "message": str(failure),
            "type": kind,
            "param": failure.param,
            "code": failure.code,
        }
    }
