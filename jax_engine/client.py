"""A typed client for `jax_engine.v1.Inference`. It needs grpcio and protobuf, and no JAX."""

import dataclasses
import json
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import Any, Self

import grpc

from jax_engine.pooling_params import PoolingParams
from jax_engine.sampling_params import SamplingParams
from jax_engine.serving.v1 import inference_pb2 as messages
from jax_engine.serving.v1.inference_pb2 import Chunk, Model, PoolingResponse

__all__ = ["Chunk", "Client", "Model", "PoolingResponse", "messages"]

Prompt = str | Sequence[int]
Conversation = Iterable[Mapping[str, Any] | messages.Message]


class Client:
    """A blocking gRPC client, whose methods raise `grpc.RpcError`.

    `timeout` is the deadline of each call, in seconds. `tls` is True to trust the system's
    certificate authorities, or the PEM bytes of those to trust.
    """

    def __init__(
        self,
        address: str = "127.0.0.1:50051",
        *,
        api_key: str | None = None,
        tls: bool | bytes = False,
        timeout: float | None = None,
    ) -> None:
        settings = [("grpc.max_receive_message_length", -1)]
        if tls is False:
            self._channel = grpc.insecure_channel(address, settings)
        else:
            credentials = grpc.ssl_channel_credentials(None if tls is True else tls)
            self._channel = grpc.secure_channel(address, credentials, settings)
        metadata = [("authorization", f"Bearer {api_key}")] if api_key else []
        self._settings: dict[str, Any] = {"metadata": metadata, "timeout": timeout}

    def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        *,
        images: Iterable[bytes] = (),
        cache_salt: str | None = None,
        priority: int = 0,
        model: str | None = None,
    ) -> Generator[Chunk, None, None]:
        """`model` names an adapter. Closing or dropping the iterator aborts the request."""
        request = messages.GenerateRequest(
            prompt=_prompt(prompt, images),
            sampling_params=_sampling(sampling_params),
            cache_salt=cache_salt,
            priority=priority,
            model=model,
        )
        return self._stream("Generate", request)

    def chat(
        self,
        conversation: Conversation,
        sampling_params: SamplingParams | None = None,
        *,
        tools: Iterable[messages.Tool] = (),
        tool_choice: str | None = None,
        tool_name: str | None = None,
        allowed_tools: Iterable[str] = (),
        parallel_tool_calls: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        reasoning_effort: str | None = None,
        cache_salt: str | None = None,
        priority: int = 0,
        model: str | None = None,
    ) -> Generator[Chunk, None, None]:
        request = _chat_request(
            conversation,
            sampling_params=_sampling(sampling_params),
            tools=tools,
            tool_choice=tool_choice,
            tool_name=tool_name,
            allowed_tools=allowed_tools,
            parallel_tool_calls=parallel_tool_calls,
            continue_final_message=continue_final_message,
            chat_template_kwargs=chat_template_kwargs,
            reasoning_effort=reasoning_effort,
            cache_salt=cache_salt,
            priority=priority,
            model=model,
        )
        return self._stream("Chat", request)

    def tokenize_chat(self, conversation: Conversation, **options: Any) -> list[int]:
        """The prompt that `chat` would use with the same keywords."""
        reply = self._call("TokenizeChat", _chat_request(conversation, **options))
        return list(messages.TokenIds.FromString(reply).ids)

    def embed(
        self, inputs: str | Iterable[Prompt], pooling_params: PoolingParams | None = None
    ) -> PoolingResponse:
        return self._pool("Embed", inputs, pooling_params)

    def classify(
        self, inputs: str | Iterable[Prompt], pooling_params: PoolingParams | None = None
    ) -> PoolingResponse:
        return self._pool("Classify", inputs, pooling_params)

    def reward(
        self, inputs: str | Iterable[Prompt], pooling_params: PoolingParams | None = None
    ) -> PoolingResponse:
        return self._pool("Reward", inputs, pooling_params)

    def score(
        self,
        queries: str | Iterable[str],
        documents: str | Iterable[str],
        pooling_params: PoolingParams | None = None,
    ) -> PoolingResponse:
        request = messages.ScoreRequest(
            queries=_listed(queries),
            documents=_listed(documents),
            pooling_params=_fields(pooling_params),
        )
        return PoolingResponse.FromString(self._call("Score", request))

    def get_model(self) -> Model:
        return Model.FromString(self._call("GetModel", messages.GetModelRequest()))

    def load_adapter(self, name: str, path: str, *, replace: bool = False) -> Model:
        request = messages.LoadAdapterRequest(name=name, path=path, replace=replace)
        return Model.FromString(self._call("LoadAdapter", request))

    def unload_adapter(self, name: str) -> Model:
        request = messages.UnloadAdapterRequest(name=name)
        return Model.FromString(self._call("UnloadAdapter", request))

    def sleep(self, level: int = 1) -> Model:
        return Model.FromString(self._call("Sleep", messages.SleepRequest(level=level)))

    def wake_up(self) -> Model:
        return Model.FromString(self._call("WakeUp", messages.WakeUpRequest()))

    def reload_weights(self, path: str, *, mapping: str | None = None) -> Model:
        request = messages.ReloadWeightsRequest(path=path, mapping=mapping)
        return Model.FromString(self._call("ReloadWeights", request))

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _pool(
        self, method: str, inputs: str | Iterable[Prompt], params: PoolingParams | None
    ) -> PoolingResponse:
        request = messages.PoolingRequest(
            inputs=map(_prompt, _listed(inputs)), pooling_params=_fields(params)
        )
        return PoolingResponse.FromString(self._call(method, request))

    def _call(self, method: str, request: Any) -> bytes:
        call: Any = self._channel.unary_unary(f"/jax_engine.v1.Inference/{method}")
        return call(request.SerializeToString(), **self._settings)

    def _stream(self, method: str, request: Any) -> Generator[Chunk, None, None]:
        call: Any = self._channel.unary_stream(f"/jax_engine.v1.Inference/{method}")
        responses = call(request.SerializeToString(), **self._settings)
        try:
            yield from map(Chunk.FromString, responses)
        finally:
            responses.cancel()


def _listed(items: str | Iterable[Any]) -> list[Any]:
    return [items] if isinstance(items, str) else list(items)


def _prompt(prompt: Prompt, images: Iterable[bytes] = ()) -> messages.Prompt:
    if isinstance(prompt, str):
        return messages.Prompt(text=prompt, images=images)
    return messages.Prompt(tokens=messages.TokenIds(ids=prompt), images=images)


def _chat_request(
    conversation: Conversation, chat_template_kwargs: Mapping[str, Any] | None = None, **fields: Any
) -> messages.ChatRequest:
    variables = json.dumps(dict(chat_template_kwargs or {}))
    return messages.ChatRequest(messages=conversation, chat_template_kwargs=variables, **fields)


def _fields(params: PoolingParams | SamplingParams | None) -> dict[str, Any]:
    # Replacing checks it again, in case it was changed.
    return {} if params is None else dataclasses.asdict(dataclasses.replace(params))


def _sampling(params: SamplingParams | None) -> messages.SamplingParams:
    fields = _fields(params)
    structure = fields.get("structured_outputs") or {}
    if isinstance(structure.get("json"), dict):
        structure["json"] = json.dumps(structure["json"])
    for name in ("thinking_start", "thinking_end"):  # The server knows its model's own.
        if fields.get(name) == getattr(SamplingParams, name):
            del fields[name]
    return messages.SamplingParams(**fields)
