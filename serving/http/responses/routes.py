"""Creates responses, and keeps them for `previous_response_id`."""

import asyncio
import json
from collections.abc import AsyncIterator, Mapping
from http import HTTPStatus

from starlette.responses import Response

from jax_engine.serving.core import limits
from jax_engine.serving.core.chat import start_chat
from jax_engine.serving.core.failures import RequestError, invalid, too_large
from jax_engine.serving.core.service import RequestHandle, Service
from jax_engine.serving.http.encoding import Json, encode, event_stream
from jax_engine.serving.http.responses.output import ResponseBuilder
from jax_engine.serving.http.responses.request import ResponsesBody, is_reference, to_messages


async def create(handle: RequestHandle, body: ResponsesBody) -> Response:
    messages = await _conversation(handle, body)
    request = await handle.prepare(lambda: body.chat(messages))
    keep = -1 if body.truncation == "auto" else None
    chat = await start_chat(handle, request, body.sampling(), truncate_prompt_tokens=keep)
    builder = ResponseBuilder(chat, body)

    async def store() -> bytes:
        """An entry is two lines of JSON: the response, and the messages before it."""
        response, service = builder.response, handle.service
        text = (await handle.prepare(lambda: encode(response))).encode()
        if body.store:
            entry = text + b"\n" + (await handle.prepare(lambda: encode(messages))).encode()
            if not service.responses.put(handle.tenant, response["id"], entry):
                response["store"] = False
                return encode(response).encode()
        return text

    async def events() -> AsyncIterator[list[Json]]:
        yield builder.start()
        async for output in chat.stream:
            yield builder.push(output)
        await store()
        yield builder.end()

    if body.stream:
        return event_stream(handle.service, events(), builder.fail)
    [output] = await chat.stream.finish()
    await asyncio.to_thread(builder.push, output)
    return Response(await store(), media_type="application/json")


def retrieve(service: Service, tenant: int, name: str, query: Mapping[str, str]) -> Response:
    if query.get("stream", "false") != "false":
        raise invalid("a stored response cannot be streamed", "stream")
    response = service.responses.get(tenant, name).partition(b"\n")[0]
    return Response(response, media_type="application/json")


async def _conversation(handle: RequestHandle, body: ResponsesBody) -> list[Json]:
    """What comes from the store counts against the request's limits, as if it had been sent."""

    def load(name: str, param: str, *, whole: bool = False) -> bytes:
        entry = handle.service.responses.get(handle.tenant, name, param)
        handle.claim_bytes(len(entry := entry if whole else entry.partition(b"\n")[0]))
        if handle.size > (most := handle.options.max_body_bytes):
            raise too_large(f"the conversation has more than the {most} bytes of --max-body-bytes")
        return entry

    items = [] if isinstance(body.input, str) else body.input
    limits.check_entries({"messages": items})
    ids = (str(each.get("id")) for each in items if is_reference(each))
    # An item's id has its response's in the middle.
    referred = {each: load(f"resp_{[*each.split('_'), ''][1]}", "input") for each in ids}
    earlier = body.previous_response_id
    entry = b"" if earlier is None else load(earlier, "previous_response_id", whole=True)

    def find_item(item_id: str) -> Json:
        for item in json.loads(referred[item_id])["output"]:
            if item["id"] == item_id:
                return item
        raise RequestError(HTTPStatus.NOT_FOUND, None, f"the item {item_id!r} is unknown", "input")

    def build() -> list[Json]:
        messages = to_messages(body.input, find_item)
        if entry:
            response, before = map(json.loads, entry.split(b"\n"))
            messages = before + to_messages(response["output"], find_item) + messages
        limits.check_entries({"messages": messages})
        return messages

    return await handle.prepare(build)
