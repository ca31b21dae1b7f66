"""From a chat request to a prompt and a grammar, and from the output to a reply."""

import bisect
import itertools
import re
from dataclasses import dataclass
from typing import Any

import pydantic

from jax_engine import CompletionOutput, OutputStream, RequestOutput
from jax_engine.serving.chat import harmony
from jax_engine.serving.chat.parser import ReplyParser
from jax_engine.serving.chat.parts import Kind, Part
from jax_engine.serving.chat.reasoning import HARMONY_TAGS, REASONING_PARSERS, THINK, Thinking
from jax_engine.serving.core import limits
from jax_engine.serving.core.failures import invalid
from jax_engine.serving.core.options import NOT_TEMPLATE_VARIABLES
from jax_engine.serving.core.service import RequestHandle, Sampling, Service
from jax_engine.serving.core.tool_choice import CallPlan, plan_calls

_SWITCHES = re.compile(r"\benable_thinking\b|(?<![\w.])thinking(?= is (?:not )?defined)")


class ChatRequest(pydantic.BaseModel):
    """The fields of OpenAI's chat request that decide the prompt and the tool calls."""

    messages: list[dict[str, Any]] = []
    tools: list[Any] = []
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None


@dataclass
class Reply:
    """A delta of one sample, split into content, reasoning and tool calls."""

    parts: list[Part]
    finish_reason: str | None

    def text(self, kind: Kind) -> str:
        return "".join([part.text for part in self.parts if part.kind == kind])


@dataclass
class Chat:
    """A chat that has started."""

    handle: RequestHandle
    stream: OutputStream[RequestOutput]
    parsers: list[ReplyParser]  # For each sample.
    calls: CallPlan

    def reply(self, sample: CompletionOutput) -> Reply:
        self.handle.check(sample)
        parser, reason = self.parsers[sample.index], sample.finish_reason
        parts = parser.push(sample.text, final=reason is not None)
        if self.calls.is_forced:  # Anything else is the start of a call that was cut short.
            parts = [part for part in parts if part.kind != "content"]
        # OpenAI says "stop" for a call that the request asked for by name.
        ends_in_calls = reason == "stop" and parser.has_calls and not self.calls.is_named
        return Reply(parts, "tool_calls" if ends_in_calls else reason)

    def count_reasoning_tokens(self, tokens: list[int]) -> int:
        """Of an output that has reasoning: those up to its end tag."""
        end = (self.handle.service.parsers.tags or THINK).end.encode()
        pieces = list(map(self.handle.llm.get_token_bytes, tokens))
        if (place := b"".join(pieces).find(end)) < 0:
            return len(tokens)
        return 1 + bisect.bisect_left([*itertools.accumulate(map(len, pieces))], place + len(end))


async def start_chat(
    handle: RequestHandle, request: ChatRequest, sampling: Sampling, **encoding: Any
) -> Chat:
    service, parallel = handle.service, request.parallel_tool_calls
    arguments = request.tools, request.tool_choice, sampling.get("structured_outputs")
    calls = await handle.prepare(lambda: plan_calls(service, *arguments, parallel=parallel))
    prompt = await render(handle, request)
    prefill = str((request.continue_final_message and request.messages[-1].get("content")) or "")

    tags, own_tags = (
        service.parsers.tags,
        REASONING_PARSERS.get(service.parsers.models_reasoning or ""),
    )
    thinking = Thinking.OVER if own_tags is None else own_tags.after(prompt, prefill)
    fields = {"max_tokens": None, **sampling, "structured_outputs": calls.structure}
    if own_tags is not None:
        fields = {"thinking_start": own_tags.start, "thinking_end": own_tags.end, **fields}
        # Offering tools must not keep a model from reasoning, even if that is left in its content.
        offers_tools = calls.formats and "structural_tag" in (calls.structure or ())
        if calls.structure and (tags or (offers_tools and not calls.is_forced)):
            fields["structured_outputs"] = own_tags.delay(calls.structure, thinking)
        if request.reasoning_effort == "none" and not thinking_switches(service):
            fields.setdefault("thinking_token_budget", 0)
    if tags is HARMONY_TAGS:
        fields["stop_token_ids"] = _with_token(service, fields.get("stop_token_ids"), harmony.CALL)
    marks = [each for format in calls.formats for each in (format.start, format.head, format.tail)]
    if service.has_special_tokens(" ".join([*marks, *([tags.start, tags.end] if tags else ())])):
        fields |= {"skip_special_tokens": False, "spaces_between_special_tokens": False}
    stream = await handle.generate([prompt], fields, **{"add_special_tokens": False, **encoding})
    parsers = [
        ReplyParser(tags, thinking, calls.formats, calls.schemas, parallel=parallel)
        for _ in range(handle.sequences)
    ]
    return Chat(handle, stream, parsers, calls)


async def render(handle: RequestHandle, request: ChatRequest) -> str:
    if reserved := request.chat_template_kwargs.keys() & NOT_TEMPLATE_VARIABLES:
        raise invalid(f"chat_template_kwargs cannot set {min(reserved)!r}", "chat_template_kwargs")
    service, options = handle.service, handle.options
    variables = {**(options.default_chat_template_kwargs or {}), **_effort(service, request)}
    return await handle.llm.render_chat(
        request.messages,
        chat_template=options.chat_template,
        add_generation_prompt=request.add_generation_prompt,
        continue_final_message=request.continue_final_message,
        tools=request.tools or None,
        chat_template_kwargs=variables | request.chat_template_kwargs,
        split_special_tokens=options.split_special_tokens,
    )


async def tokenize_chat(handle: RequestHandle, request: ChatRequest) -> list[int]:
    """The prompt may be longer than `max_model_len`."""
    text = await render(handle, request)
    limits.check_conversion(text, handle.llm.max_model_len)
    return await handle.llm.tokenize(text, add_special_tokens=False)


def thinking_switches(service: Service) -> set[str]:
    """The variables by which the chat template turns reasoning on and off."""
    return set(_SWITCHES.findall(service.template))


def _effort(service: Service, request: ChatRequest) -> dict[str, Any]:
    effort = request.chat_template_kwargs.get("reasoning_effort") or request.reasoning_effort
    if not effort:
        return {}
    switches = thinking_switches(service)
    if not (switches or "reasoning_effort" in service.template or effort == "none"):
        message = "this model's chat template has no reasoning_effort, and no switch for thinking"
        raise invalid(message, "reasoning_effort")
    levels = {"reasoning_effort": effort} if effort != "none" or not switches else {}
    return levels | dict.fromkeys(switches, effort != "none")


def _with_token(service: Service, ids: Any, text: str) -> Any:
    own = [index for index, token in service.special_tokens.items() if token == text]
    return [*(ids or ()), *own] if isinstance(ids, list | None) else ids
