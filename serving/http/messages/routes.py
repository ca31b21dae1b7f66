"""/v1/messages and /v1/messages/count_tokens."""

from collections.abc import AsyncIterator

from starlette.responses import Response

from jax_engine.serving.core.chat import start_chat, tokenize_chat
from jax_engine.serving.core.service import RequestHandle
from jax_engine.serving.http.encoding import Json, anthropic_error, event_stream, json_response
from jax_engine.serving.http.messages.output import MessageBuilder
from jax_engine.serving.http.messages.request import CountTokensBody, MessagesBody


async def create(handle: RequestHandle, body: MessagesBody) -> Response:
    request = await handle.prepare(lambda: body.chat(handle.service))
    chat = await start_chat(handle, request, body.sampling())
    builder = MessageBuilder(chat, body)

    async def events() -> AsyncIterator[list[Json]]:
        async for output in chat.stream:
            yield builder.push(output)

    if body.stream:
        return event_stream(handle.service, events(), lambda failure: [anthropic_error(failure)])
    [output] = await chat.stream.finish()

    def whole() -> Json:
        builder.push(output)
        return builder.message

    return await json_response(whole)


async def count_tokens(handle: RequestHandle, body: CountTokensBody) -> Response:
    body.other_fields()
    ids = await tokenize_chat(handle, await handle.prepare(lambda: body.chat(handle.service)))
    return await json_response(lambda: {"input_tokens": len(ids)})
