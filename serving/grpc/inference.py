"""`jax_engine.v1.Inference`."""

import asyncio
import json
from collections.abc import AsyncIterator
from typing import Any

from jax_engine import (
    Logprob,
    PoolingParams,
    PoolingRequestOutput,
)
from jax_engine.serving.chat.parser import ReplyParser
from jax_engine.serving.chat.parts import Part
from jax_engine.serving.core import limits, weights
from jax_engine.serving.core.chat import Chat, ChatRequest, start_chat, tokenize_chat
from jax_engine.serving.core.failures import invalid
from jax_engine.serving.core.logprobs import PositionLogprobs, likeliest
from jax_engine.serving.core.service import PoolingMethod, RequestHandle, Service
from jax_engine.serving.core.tool_choice import CallPlan
from jax_engine.serving.grpc.methods import set_fields
from jax_engine.serving.v1 import inference_pb2 as pb

DESCRIPTOR = pb.DESCRIPTOR.services_by_name["Inference"]


class Inference:
    """The servicer of the engine's own API, which takes and returns text."""

    def __init__(self, service: Service) -> None:
        self._service = service

    async def Generate(
        self, request: pb.GenerateRequest, handle: RequestHandle
    ) -> AsyncIterator[pb.Chunk]:
        _set_salt_and_priority(request, handle)
        handle.adapter = self._service.check_model(request.model)
        prompt, sampling = await handle.prepare(
            lambda: (_prompt(request.prompt), set_fields(request.sampling_params))
        )
        stream = await handle.generate([prompt], {"max_tokens": None, **sampling})
        raw_text = Chat(handle, stream, [ReplyParser()] * handle.sequences, CallPlan(None))
        async for chunk in _chunks(raw_text, request.sampling_params):
            yield chunk

    async def Chat(self, request: pb.ChatRequest, handle: RequestHandle) -> AsyncIterator[pb.Chunk]:
        _set_salt_and_priority(request, handle)
        handle.adapter = self._service.check_model(request.model)
        chat, sampling = await handle.prepare(
            lambda: (_chat_request(request), set_fields(request.sampling_params))
        )
        async for chunk in _chunks(
            await start_chat(handle, chat, sampling), request.sampling_params
        ):
            yield chunk

    async def TokenizeChat(self, request: pb.ChatRequest, handle: RequestHandle) -> pb.TokenIds:
        chat = await handle.prepare(lambda: _chat_request(request))
        return pb.TokenIds(ids=await tokenize_chat(handle, chat))

    async def Embed(self, request: pb.PoolingRequest, handle: RequestHandle) -> pb.PoolingResponse:
        return await _pool(request, handle, handle.llm.embed)

    async def Classify(
        self, request: pb.PoolingRequest, handle: RequestHandle
    ) -> pb.PoolingResponse:
        response = await _pool(request, handle, handle.llm.classify)
        width = len(response.results[0].values)
        response.labels.extend(self._service.class_labels(_pooling_params(request), width))
        return response

    async def Reward(self, request: pb.PoolingRequest, handle: RequestHandle) -> pb.PoolingResponse:
        return await _pool(request, handle, handle.llm.reward)

    async def Score(self, request: pb.ScoreRequest, handle: RequestHandle) -> pb.PoolingResponse:
        handle.priority = request.priority
        texts = list(request.queries), list(request.documents)
        return _pooling_response(await handle.score(*texts, _pooling_params(request)))

    async def GetModel(self, _: pb.GetModelRequest) -> pb.Model:
        return self._model()

    async def LoadAdapter(self, request: pb.LoadAdapterRequest, handle: RequestHandle) -> pb.Model:
        adapters = self._service.adapters
        await adapters.load(handle.llm, request.name, request.path, replace=request.replace)
        return self._model()

    async def UnloadAdapter(self, request: pb.UnloadAdapterRequest) -> pb.Model:
        self._service.adapters.unload(request.name)
        return self._model()

    async def Sleep(self, request: pb.SleepRequest, handle: RequestHandle) -> pb.Model:
        await weights.sleep(handle, request.level if request.HasField("level") else 1)
        return self._model()

    async def WakeUp(self, request: pb.WakeUpRequest, handle: RequestHandle) -> pb.Model:
        await weights.wake_up(handle)
        return self._model()

    async def ReloadWeights(
        self, request: pb.ReloadWeightsRequest, handle: RequestHandle
    ) -> pb.Model:
        await weights.reload(handle, request.path, request.mapping or None)
        return self._model()

    def _model(self) -> pb.Model:
        llm = self._service.llm
        return pb.Model(
            name=self._service.names[0],
            tasks=llm.supported_tasks,
            is_sleeping=llm.is_sleeping,
            max_model_len=llm.max_model_len,
            vocab_size=llm.info.vocab_size,
            adapters=self._service.adapters.by_name,
        )


def _set_salt_and_priority(
    request: pb.GenerateRequest | pb.ChatRequest | pb.PoolingRequest, handle: RequestHandle
) -> None:
    handle.cache_salt, handle.priority = request.cache_salt or None, request.priority


def _prompt(prompt: pb.Prompt) -> Any:
    given: dict[str, Any] = {"prompt": prompt.text}
    if prompt.HasField("tokens"):
        given = {"prompt_token_ids": list(prompt.tokens.ids)}
    return given | {"multi_modal_data": {"image": list(prompt.images)}} if prompt.images else given


def _chat_request(request: pb.ChatRequest) -> ChatRequest:
    def message(given: pb.Message) -> dict[str, Any]:
        calls = [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
            for c in given.tool_calls
        ]
        fields = {"content": "", **set_fields(given), "tool_calls": calls}
        if fields.pop("parts", None):
            parts = [*[pb.Part(text=given.content)] * bool(given.content), *given.parts]
            fields["content"] = [{"type": x.WhichOneof("form"), **set_fields(x)} for x in parts]
        return fields

    def tool(given: pb.Tool) -> dict[str, Any]:
        schema = _json_object("a tool's parameters", given.parameters)
        return {"type": "function", "function": {**set_fields(given), "parameters": schema}}

    choice: Any = request.tool_choice or None
    if request.HasField("tool_name"):
        choice = {"function": {"name": request.tool_name}}
    if request.allowed_tools:
        allowed = [{"function": {"name": name}} for name in request.allowed_tools]
        choice = {"allowed_tools": {"mode": choice or "auto", "tools": allowed}}
    return ChatRequest.model_construct(
        messages=list(map(message, request.messages)),
        tools=list(map(tool, request.tools)),
        tool_choice=choice,
        reasoning_effort=request.reasoning_effort,
        parallel_tool_calls=request.parallel_tool_calls
        or not request.HasField("parallel_tool_calls"),
        continue_final_message=request.continue_final_message,
        chat_template_kwargs=_json_object("chat_template_kwargs", request.chat_template_kwargs),
    )


def _json_object(name: str, text: str) -> dict[str, Any]:
    limits.check_values(sum(map(text.count, ",[{")))
    try:
        if isinstance(value := json.loads(text or "{}"), dict):
            return value
    except ValueError as error:
        raise invalid(f"{name} is not JSON: {error}") from None
    raise invalid(f"{name} must be a JSON object")


async def _chunks(chat: Chat, params: pb.SamplingParams) -> AsyncIterator[pb.Chunk]:
    is_first = True
    async for output in chat.stream:
        for sample in output.outputs:
            reply, stop = chat.reply(sample), sample.stop_reason
            chunk = pb.Chunk(
                index=sample.index,
                text=reply.text("content"),
                reasoning=reply.text("reasoning"),
                tool_calls=[_call(part) for part in reply.parts if part.kind == "call"],
                token_ids=sample.token_ids,
                logprobs=_logprobs(sample.token_ids, sample.logprobs, params.logprobs),
                finish_reason=reply.finish_reason,
                stop_string=stop if isinstance(stop, str) else None,
                stop_token_id=stop if isinstance(stop, int) else None,
                prompt_tokens=len(output.prompt_token_ids),
                cached_tokens=output.num_cached_tokens,
            )
            if is_first and output.prompt_logprobs:
                scored = output.prompt_token_ids[1:], output.prompt_logprobs[1:]
                chunk.prompt_logprobs.extend(
                    await asyncio.to_thread(_logprobs, *scored, params.prompt_logprobs)
                )
            is_first = False
            yield chunk


def _call(part: Part) -> pb.ToolCall:
    assert part.call is not None
    known = vars(part.call) if part.is_first else {"index": part.call.index}
    return pb.ToolCall(**known, arguments=part.text)


def _logprobs(tokens: list[int], entries: Any, count: int) -> list[pb.TokenLogprobs]:
    def one(token: int, found: Logprob) -> pb.Logprob:
        text = found.decoded_token
        return pb.Logprob(token_id=token, logprob=found.logprob, rank=found.rank, text=text)

    def position(token: int, entry: PositionLogprobs) -> pb.TokenLogprobs:
        top = [one(*each) for each in likeliest(entry, count)]
        return pb.TokenLogprobs(chosen=one(token, entry[token]), likeliest=top)

    return list(map(position, tokens, entries or ()))


def _pooling_params(request: pb.PoolingRequest | pb.ScoreRequest) -> PoolingParams:
    return PoolingParams(**set_fields(request.pooling_params))


async def _pool(
    request: pb.PoolingRequest, handle: RequestHandle, method: PoolingMethod
) -> pb.PoolingResponse:
    _set_salt_and_priority(request, handle)
    handle.claim(len(request.inputs))
    prompts, params = await handle.prepare(
        lambda: (list(map(_prompt, request.inputs)), _pooling_params(request))
    )
    results = await handle.pool(method, prompts, pooling_params=params)
    return await asyncio.to_thread(_pooling_response, results)


def _pooling_response(results: list[PoolingRequestOutput]) -> pb.PoolingResponse:
    response = pb.PoolingResponse()
    for result in results:
        data, tokens = result.outputs.data, len(result.prompt_token_ids)
        response.results.add(values=data.ravel().tolist(), shape=data.shape, prompt_tokens=tokens)
    return response
