"""The routes."""

import typing
from collections.abc import Awaitable, Callable, Coroutine
from http import HTTPStatus
from typing import Any

import prometheus_client
from fastapi import FastAPI, Request, Response
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

import jax_engine
from jax_engine.serving.core.failures import RequestError, unavailable
from jax_engine.serving.core.service import RequestHandle, Service
from jax_engine.serving.http import admin, bodies, generation, messages, pooling, responses, tokens
from jax_engine.serving.http.encoding import Json, error_response
from jax_engine.serving.http.gate import AdmissionMiddleware

Route = Callable[[RequestHandle, Any], Awaitable[Response]]

_POSTS: dict[str, Route] = {
    "/v1/chat/completions": generation.chat,
    "/v1/completions": generation.complete,
    "/v1/responses": responses.create,
    "/v1/messages": messages.create,
    "/v1/messages/count_tokens": messages.count_tokens,
    "/v1/embeddings": pooling.embed,
    "/pooling": pooling.encode,
    "/classify": pooling.classify,
    **dict.fromkeys(("/score", "/v1/score", "/v2/score"), pooling.score),
    **dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank"), pooling.rerank),
    "/tokenize": tokens.tokenize,
    "/detokenize": tokens.detokenize,
    "/v1/load_lora_adapter": admin.load_adapter,
    "/v1/unload_lora_adapter": admin.unload_adapter,
    "/reload_weights": admin.reload_weights,
}


def make_app(service: Service) -> ASGIApp:
    # The pages of documentation load their scripts from elsewhere, so only the schema is served.
    app = FastAPI(title="jax-engine", version=jax_engine.__version__, docs_url=None, redoc_url=None)
    for path, route in _POSTS.items():
        app.router.add_api_route(
            path,
            _schema_of(route),
            methods=["POST"],
            name=route.__name__,
            route_class_override=_Post,
        )

    @app.get("/v1/models")
    async def models() -> Json:
        names = [*service.names, *service.adapters.by_name]
        return {"object": "list", "data": [_model_card(service, name) for name in names]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        service.check_model(name)
        return _model_card(service, name)

    @app.get("/v1/responses/{name}")
    async def response(name: str, request: Request) -> Response:
        return responses.retrieve(service, request.scope["tenant"], name, request.query_params)

    @app.delete("/v1/responses/{name}")
    async def delete_response(name: str, request: Request) -> Json:
        service.responses.delete(request.scope["tenant"], name)
        return {"id": name, "object": "response", "deleted": True}

    @app.get("/health")
    @app.get("/ping")
    @app.post("/ping")
    async def health() -> Response:
        cause = service.why_not_ready
        return Response() if cause is None else error_response(unavailable(cause), "/health")

    @app.get("/version")
    async def version() -> Json:
        return {"version": jax_engine.__version__}

    @app.post("/start_profile")
    @app.post("/stop_profile")
    async def profile(request: Request) -> Response:
        await service.profiler.set_running(request.scope["path"] == "/start_profile")
        return Response()

    app.post("/sleep")(admin.sleep)
    app.post("/wake_up")(admin.wake_up)

    @app.get("/is_sleeping")
    async def is_sleeping() -> Json:
        return {"is_sleeping": service.llm.is_sleeping}

    @app.get("/metrics")
    async def metrics() -> Response:
        text = prometheus_client.generate_latest(service.metrics.registry)
        return Response(text, media_type="text/plain; version=0.0.4; charset=utf-8")

    async def handle(request: Request, error: Exception) -> Response:
        return error_response(service.report(_reworded(request, error)), request.scope["path"])

    for kind in (RequestError, jax_engine.JaxEngineError, HTTPException):
        app.add_exception_handler(kind, handle)
    app.add_middleware(AdmissionMiddleware, service=service)
    if origins := service.options.allowed_origins:  # Outermost, since a preflight has no key.
        app.add_middleware(CORSMiddleware, origins, ["*"], ["*"], expose_headers=["*"])
    return app


class _Post(APIRoute):
    """A route that parses its own body, because FastAPI would do so on the event loop."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        route = _POSTS[self.path]
        kind = typing.get_type_hints(route)["body"]

        async def endpoint(request: Request) -> Response:
            handle: RequestHandle = request.scope["handle"]
            data = await request.body()
            body = await handle.prepare(lambda: bodies.parse(kind, data))
            handle.adapter = handle.service.check_model(body.model)
            handle.cache_salt, handle.priority = body.cache_salt, body.priority
            return await route(handle, body)

        return endpoint


def _schema_of(route: Route) -> Callable[..., None]:
    def signature(body: Any) -> None: ...

    signature.__annotations__ = {"body": typing.get_type_hints(route)["body"]}
    return signature


def _model_card(service: Service, name: str) -> Json:
    return {
        "id": name,
        "object": "model",
        "created": int(service.started_at),
        "owned_by": "jax-engine",
        "root": service.model,
        "parent": service.names[0] if name in service.adapters.by_name else None,
        "max_model_len": service.llm.max_model_len,
        "vocab_size": service.llm.info.vocab_size,
    }


def _reworded(request: Request, error: Exception) -> Exception:
    if isinstance(error, HTTPException):
        message = f"{request.method} {request.scope['path'][:100]}: {error.detail}"
        return RequestError(HTTPStatus(error.status_code), None, message)
    return error
