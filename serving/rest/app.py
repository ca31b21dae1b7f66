"""The routes."""

import typing
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Any

import prometheus_client
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

import jax_engine
from jax_engine.serving.rest import generation, pooling, tokens
from jax_engine.serving.rest.gate import Gate
from jax_engine.serving.rest.responses import Json, error_response
from jax_engine.serving.server.failures import RequestError, invalid, unavailable
from jax_engine.serving.server.service import Service
from jax_engine.serving.server.ticket import Ticket

Route = Callable[[Ticket, Any], Awaitable[Response]]

_POSTS: dict[str, Route] = {
    "/v1/chat/completions": generation.chat,
    "/v1/completions": generation.complete,
    "/v1/embeddings": pooling.embed,
    "/pooling": pooling.encode,
    "/classify": pooling.classify,
    **dict.fromkeys(("/score", "/v1/score", "/v2/score"), pooling.score),
    **dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank"), pooling.rerank),
    "/tokenize": tokens.tokenize,
    "/detokenize": tokens.detokenize,
}


def make_app(service: Service) -> ASGIApp:
    # The pages of documentation load their scripts from elsewhere, so only the schema is served.
    app = FastAPI(title="jax-engine", version=jax_engine.__version__, docs_url=None, redoc_url=None)
    for path, route in _POSTS.items():
        app.post(path, name=route.__name__)(_endpoint(service, route))

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [_model_card(service, name) for name in service.names]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        service.check_model(name)
        return _model_card(service, name)

    @app.get("/health")
    async def health() -> Response:
        cause = service.why_not_ready
        return Response() if cause is None else error_response(unavailable(cause))

    @app.get("/metrics")
    async def metrics() -> Response:
        text = prometheus_client.generate_latest(service.metrics.registry)
        return Response(text, media_type="text/plain; version=0.0.4; charset=utf-8")

    async def handle(request: Request, error: Exception) -> Response:
        return error_response(service.report(_reworded(request, error)))

    for kind in (RequestError, jax_engine.JaxEngineError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, handle)
    app.add_middleware(Gate, service=service)
    return app


def _endpoint(service: Service, route: Route) -> Callable[..., Awaitable[Response]]:
    async def endpoint(request: Request, body: Any) -> Response:
        service.check_model(body.model)
        return await route(request.scope["ticket"], body)

    endpoint.__annotations__["body"] = typing.get_type_hints(route)["body"]
    return endpoint


def _model_card(service: Service, name: str) -> Json:
    return {
        "id": name,
        "object": "model",
        "created": int(service.started_at),
        "owned_by": "jax-engine",
        "root": service.model,
        "max_model_len": service.llm.max_model_len,
        "vocab_size": service.llm.info.vocab_size,
    }


def _reworded(request: Request, error: Exception) -> Exception:
    if isinstance(error, HTTPException):
        message = f"{request.method} {request.scope['path'][:100]}: {error.detail}"
        return RequestError(HTTPStatus(error.status_code), None, message)
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        if first["type"] == "json_invalid":
            return invalid(f"the body is not JSON: {first['ctx']['error']}")
        place = [str(part) for part in first["loc"][1:]]
        return invalid(f"{'.'.join(place) or 'the body'}: {first['msg']}", next(iter(place), None))
    return error
