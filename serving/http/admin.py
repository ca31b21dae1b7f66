"""The routes that change what is served. Each needs its flag."""

from fastapi import Request, Response
from fastapi.responses import PlainTextResponse

from jax_engine.serving.core import weights
from jax_engine.serving.core.failures import invalid
from jax_engine.serving.core.service import RequestHandle
from jax_engine.serving.http.bodies import Body


class UnloadAdapterBody(Body):
    """Names an adapter."""

    lora_name: str
    lora_int_id: int | None = None  # Only a label.


class LoadAdapterBody(UnloadAdapterBody):
    """Gives a name to an adapter within --lora-dir."""

    lora_path: str
    load_inplace: bool = False  # Whether it may replace one of that name.


class ReloadWeightsBody(Body):
    """Names a folder within --weights-dir."""

    path: str
    mapping: str | None = None


async def load_adapter(handle: RequestHandle, body: LoadAdapterBody) -> Response:
    body.other_fields()
    adapters = handle.service.adapters
    await adapters.load(handle.llm, body.lora_name, body.lora_path, replace=body.load_inplace)
    return PlainTextResponse(f"loaded {body.lora_name}")


async def unload_adapter(handle: RequestHandle, body: UnloadAdapterBody) -> Response:
    body.other_fields()
    handle.service.adapters.unload(body.lora_name)
    return PlainTextResponse(f"unloaded {body.lora_name}")


async def reload_weights(handle: RequestHandle, body: ReloadWeightsBody) -> Response:
    body.other_fields()
    await weights.reload(handle, body.path, body.mapping)
    return Response()


async def sleep(request: Request) -> Response:
    level = request.query_params.get("level", "1")
    if level not in ("1", "2") or request.query_params.keys() - {"level"}:
        raise invalid("/sleep takes only `level`, which is 1 or 2", "level")
    await weights.sleep(request.scope["handle"], int(level))
    return Response()


async def wake_up(request: Request) -> Response:
    if request.query_params:
        raise invalid("/wake_up takes no parameters: it restores the weights and the KV cache")
    await weights.wake_up(request.scope["handle"])
    return Response()
