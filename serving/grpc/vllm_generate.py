"""`VllmEngine.Generate`: token ids in and out, with vLLM's meaning for each field."""

import asyncio
import dataclasses
from collections.abc import AsyncIterator, Sequence
from http import HTTPStatus
from typing import Any

from smg_grpc_proto.generated import vllm_engine_pb2 as pb

from jax_engine import CompletionOutput, RequestOutput
from jax_engine.serving.core.failures import RequestError
from jax_engine.serving.core.logprobs import PositionLogprobs, likeliest
from jax_engine.serving.core.service import RequestHandle
from jax_engine.serving.grpc.methods import set_fields

_REQUEST_FIELDS = {"request_id", "tokenized", "text", "sampling_params", "stream"}
_CONSTRAINTS = {"json_schema": "json"}  # The others have the same names.
# Where the zero of a field that was not sent differs from SamplingParams' default.
_ZEROS = {"max_tokens": None, "skip_special_tokens": False, "spaces_between_special_tokens": False}
_TAIL_TOKENS = 16


async def generate(
    request: pb.GenerateRequest, handle: RequestHandle
) -> AsyncIterator[pb.GenerateResponse]:
    handle.client_id = request.request_id
    for field, value in request.ListFields():
        if field.name not in _REQUEST_FIELDS and (field.name, value) != ("data_parallel_rank", 0):
            raise RequestError(HTTPStatus.NOT_IMPLEMENTED, None, f"{field.name} is not supported")
    prompt: Any = request.text
    if request.HasField("tokenized"):
        prompt = {"prompt_token_ids": list(request.tokenized.input_ids)}
    sampling = await handle.prepare(lambda: _sampling(request, handle))
    keep = sampling.pop("truncate_prompt_tokens", None)
    stream = await handle.generate(
        [prompt], sampling, truncate_prompt_tokens=keep, use_model_defaults=False
    )

    params = request.sampling_params
    if not request.stream:
        [output] = await stream.finish()
        for sample in output.outputs:
            handle.check(sample)
            yield await asyncio.to_thread(_complete, output, sample, params)
        return
    wholes: dict[int, CompletionOutput] = {}
    async for output in stream:
        for sample in output.outputs:
            handle.check(sample)
            is_first = sample.index not in wholes
            if sample.token_ids:
                fields = _fields(output, sample, params, with_prompt=is_first)
                chunk = pb.GenerateStreamChunk(token_ids=sample.token_ids, **fields)
                yield pb.GenerateResponse(chunk=chunk)
            whole = wholes.setdefault(sample.index, sample)
            if not is_first:
                whole.token_ids += sample.token_ids
                if whole.logprobs is not None:
                    whole.logprobs += sample.logprobs or ()
            if sample.finish_reason is not None:
                ended = dataclasses.replace(
                    sample, token_ids=whole.token_ids, logprobs=whole.logprobs
                )
                yield _complete(output, ended, params)


def _sampling(request: pb.GenerateRequest, handle: RequestHandle) -> dict[str, Any]:
    fields = {**_ZEROS, **set_fields(request.sampling_params)}
    fields["detokenize"] = "stop" in fields  # No text is sent back.
    starts_at_once = fields.pop("grammar_from_first_token", False)
    kind = request.sampling_params.WhichOneof("constraint")
    value = fields.pop(kind, None)
    if kind is None or value is False:
        return fields
    structure = {
        _CONSTRAINTS.get(kind, kind): value.get("choices", []) if kind == "choice" else value
    }
    markers = handle.service.parsers.tags
    if markers is not None and not starts_at_once:
        ids = [
            i for i in request.tokenized.input_ids[-_TAIL_TOKENS:] if i < handle.llm.info.vocab_size
        ]
        tail = request.text or str(handle.llm.get_tokenizer().decode(ids))
        structure = markers.delay(structure, markers.after(tail))
    return {**fields, "structured_outputs": structure}


def _complete(
    output: RequestOutput, sample: CompletionOutput, params: pb.SamplingParams
) -> pb.GenerateResponse:
    stop = sample.stop_reason
    complete = pb.GenerateComplete(
        output_ids=sample.token_ids,
        finish_reason=sample.finish_reason,
        matched_token_id=stop if isinstance(stop, int) else None,
        matched_stop_str=stop if isinstance(stop, str) else None,
        **_fields(output, sample, params, with_prompt=True),
    )
    return pb.GenerateResponse(complete=complete)


def _fields(
    output: RequestOutput, sample: CompletionOutput, params: pb.SamplingParams, *, with_prompt: bool
) -> dict[str, Any]:
    """Those that a chunk and a complete response share."""
    fields: dict[str, Any] = {
        "index": sample.index,
        "prompt_tokens": len(output.prompt_token_ids),
        "completion_tokens": len(sample.token_ids),
        "cached_tokens": output.num_cached_tokens,
    }
    if sample.logprobs:
        pairs = zip(sample.token_ids, sample.logprobs, strict=True)
        fields["output_logprobs"] = pb.OutputLogProbs(
            token_ids=sample.token_ids,
            token_logprobs=[entry[token].logprob for token, entry in pairs],
            top_logprobs=_tops(sample.logprobs, params.logprobs),
        )
    if with_prompt and (entries := output.prompt_logprobs):
        tokens = output.prompt_token_ids[: len(entries)]  # An abort can cut them short.
        values = (e[token].logprob if e else None for token, e in zip(tokens, entries, strict=True))
        fields["input_logprobs"] = pb.InputLogProbs(
            token_ids=tokens,
            token_logprobs=[pb.InputTokenLogProb(value=value) for value in values],
            top_logprobs=_tops(entries, params.prompt_logprobs),
        )
    return fields


def _tops(entries: Sequence[PositionLogprobs | None], count: int) -> list[pb.TopLogProbs]:
    tops = (dict(likeliest(entry or {}, count)) for entry in entries if count)
    return [
        pb.TopLogProbs(token_ids=list(top), values=[each.logprob for each in top.values()])
        for top in tops
    ]
