"""/v1/completions and /v1/chat/completions."""

import collections
import time
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass, field, replace

from starlette.responses import Response

from jax_engine import CompletionOutput, OutputStream, RequestOutput
from jax_engine.serving.chat.parts import Part
from jax_engine.serving.core.chat import Reply, start_chat
from jax_engine.serving.core.logprobs import PositionLogprobs
from jax_engine.serving.core.service import RequestHandle
from jax_engine.serving.http.bodies import ChatBody, CompletionBody, GenerationBody, prompts_of
from jax_engine.serving.http.encoding import Json, chunk_stream, json_response
from jax_engine.serving.http.logprobs import LogprobWriter, for_prompt
from jax_engine.serving.http.offsets import TextOffsets

_COMPLETION_TOKENS = 16


async def complete(handle: RequestHandle, body: CompletionBody) -> Response:
    prompts = prompts_of(handle, "prompt", body.prompt)
    sampling = {"max_tokens": _COMPLETION_TOKENS, **body.sampling(), "logprobs": body.logprobs}
    wants_prompt_logprobs = "prompt_logprobs" in sampling
    if body.echo and body.logprobs is not None:
        sampling.setdefault("prompt_logprobs", body.logprobs)
    # Evaluation harnesses score a text this way. The engine needs one token, which is dropped.
    if only_echoes := body.echo and sampling["max_tokens"] == 0:
        sampling["max_tokens"] = 1
    stream = await handle.generate(
        prompts,
        sampling,
        add_special_tokens=body.add_special_tokens,
        truncate_prompt_tokens=body.truncate_prompt_tokens,
    )
    writer = LogprobWriter(handle.service, body.return_tokens_as_token_ids)
    offsets = collections.defaultdict[int, TextOffsets](
        lambda: TextOffsets(writer.bytes_of, handle.service.special_tokens)
    )
    skips_special = sampling.get("skip_special_tokens", True)

    def choice(output: RequestOutput, sample: CompletionOutput, index: int, is_first: bool) -> Json:
        text, tokens = sample.text, sample.token_ids
        entries: list[PositionLogprobs | None] = [*(sample.logprobs or ())]
        ids, echoed = [], ""
        if is_first and body.echo:
            ids = output.prompt_token_ids
            echoed = output.prompt or str(handle.llm.get_tokenizer().decode(ids))
            entries = [*(output.prompt_logprobs or ()), *entries]
        result: Json = {"text": echoed + text, "logprobs": None}
        if body.logprobs is not None:
            starts = offsets[index].of_prompt(ids, echoed) if ids else []
            starts += offsets[index].of_output(tokens, skips_special=skips_special)
            logprobs = writer.for_completion(ids + tokens, entries)
            result["logprobs"] = {**logprobs, "text_offset": starts}
        if is_first and wants_prompt_logprobs:
            result["prompt_logprobs"] = for_prompt(output.prompt_logprobs or [])
        if is_first and body.return_token_ids:
            result["prompt_token_ids"] = output.prompt_token_ids
        return result

    builder = _ResponseBuilder(handle, body, stream, choice, drops_output=only_echoes)
    return await builder.respond("cmpl", "text_completion")


async def chat(handle: RequestHandle, body: ChatBody) -> Response:
    started = await start_chat(
        handle,
        body,
        body.sampling(),
        add_special_tokens=body.add_special_tokens,
        truncate_prompt_tokens=body.truncate_prompt_tokens,
    )
    writer = LogprobWriter(handle.service, body.return_tokens_as_token_ids)

    def choice(output: RequestOutput, sample: CompletionOutput, index: int, is_first: bool) -> Json:
        reply = started.reply(sample)
        if not body.include_reasoning:
            reply.parts = [part for part in reply.parts if part.kind != "reasoning"]
        message = _message(reply, is_delta=body.stream, is_first=is_first)
        logprobs = None
        if sample.logprobs is not None:
            logprobs = writer.for_chat(sample.token_ids, sample.logprobs, body.top_logprobs)
        key = "delta" if body.stream else "message"
        return {key: message, "logprobs": logprobs, "finish_reason": reply.finish_reason}

    def about_prompt(output: RequestOutput) -> Json:
        fields: Json = (
            {"prompt_token_ids": output.prompt_token_ids} if body.return_token_ids else {}
        )
        if output.prompt_logprobs is not None:
            fields["prompt_logprobs"] = for_prompt(output.prompt_logprobs)
        return fields

    builder = _ResponseBuilder(handle, body, started.stream, choice, about_prompt)
    return await builder.respond("chatcmpl", "chat.completion" + ".chunk" * body.stream)


def _message(reply: Reply, *, is_delta: bool, is_first: bool) -> Json:
    def call(part: Part) -> Json:
        assert part.call is not None
        item: Json = {"index": part.call.index} if is_delta else {}
        if not part.is_first:
            return {**item, "function": {"arguments": part.text}}
        function = {"name": part.call.name, "arguments": part.text}
        return {**item, "id": part.call.id, "type": "function", "function": function}

    message: Json = {}
    for part in reply.parts:
        if part.kind == "call":
            message.setdefault("tool_calls", []).append(call(part))
        else:
            message[part.kind] = message.get(part.kind, "") + part.text
    return (
        {"role": "assistant", "content": None if message else "", **message}
        if is_first
        else message
    )


@dataclass
class _ResponseBuilder:
    """What the two routes share: the envelope, the order of the choices, and the usage."""

    handle: RequestHandle
    body: GenerationBody
    stream: OutputStream[RequestOutput]
    # Takes the choice's index, and whether this is its first part.
    choice: Callable[[RequestOutput, CompletionOutput, int, bool], Json]
    about_prompt: Callable[[RequestOutput], Json] = lambda _: {}
    drops_output: bool = False

    _begun: set[int] = field(default_factory=set)
    _counted: set[str] = field(default_factory=set)
    _prompt_tokens: int = 0
    _cached_tokens: int = 0
    _output_tokens: int = 0

    def __post_init__(self) -> None:
        ids = self.stream.request_ids
        samples = self.handle.sequences // len(ids)
        self._first_index = {key: number * samples for number, key in enumerate(ids)}

    async def respond(self, id_prefix: str, kind: str) -> Response:
        envelope = {
            "id": f"{id_prefix}-{self.handle.id}",
            "object": kind,
            "created": int(time.time()),
            "model": self.handle.model_name,
        }
        if self.body.stream:
            return chunk_stream(self.handle.service, self._events(envelope))
        outputs = await self.stream.finish()

        def whole() -> Json:
            choices = [each for output in outputs for each in self._choices(output)]
            about = self.about_prompt(outputs[0])
            return {**envelope, "choices": choices, "usage": self._usage(), **about}

        return await json_response(whole)

    async def _events(self, envelope: Json) -> AsyncIterator[Json]:
        options = self.body.stream_options
        async for output in self.stream:
            about = {} if self._begun else self.about_prompt(output)
            for choice in self._choices(output):
                event = {**envelope, "choices": [choice], **about}
                if options.include_usage:
                    event["usage"] = self._usage() if options.continuous_usage_stats else None
                about = {}
                yield event
        if options.include_usage:
            yield {**envelope, "choices": [], "usage": self._usage()}

    def _choices(self, output: RequestOutput) -> Iterator[Json]:
        if output.request_id not in self._counted:
            self._counted.add(output.request_id)
            self._prompt_tokens += len(output.prompt_token_ids)
            self._cached_tokens += output.num_cached_tokens
        for sample in output.outputs:
            self.handle.check(sample)
            if self.drops_output:
                sample = replace(sample, text="", token_ids=[], logprobs=[], finish_reason="length")
            self._output_tokens += len(sample.token_ids)
            index = self._first_index[output.request_id] + sample.index
            is_first = index not in self._begun
            self._begun.add(index)
            yield {
                "index": index,
                "finish_reason": sample.finish_reason,
                "stop_reason": sample.stop_reason,
                **({"token_ids": sample.token_ids} if self.body.return_token_ids else {}),
                **self.choice(output, sample, index, is_first),
            }

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._output_tokens,
            "total_tokens": self._prompt_tokens + self._output_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }
