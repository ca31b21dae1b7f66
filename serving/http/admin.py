"""The routes that change what is served. Each needs its flag."""

from fastapi import Response
from fastapi.responses import PlainTextResponse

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


async def load_adapter(handle: RequestHandle, body: LoadAdapterBody) -> Response:
    body.other_fields()
    adapters = handle.service.adapters
    await adapters.load(handle.llm, body.lora_name, body.lora_path, replace=body.load_inplace)
    return PlainTextResponse(f"loaded {body.lora_name}")


async def unload_adapter(handle: RequestHandle, body: UnloadAdapterBody) -> Response:
    body.other_fields()
    handle.service.adapters.unload(body.lora_name)
    return PlainTextResponse(f"unloaded {body.lora_name}")
