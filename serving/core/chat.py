"""From a chat request to a prompt and a grammar, and from the output to a reply."""

from dataclasses import dataclass
from typing import Any

import pydantic

from jax_engine import CompletionOutput, OutputStream, RequestOutput
from jax_engine.serving.chat import tools as grammars
from jax_engine.serving.chat.reasoning import REASONING_PARSERS, ReasoningParser
from jax_engine.serving.chat.tool_calls import (
    BARE,
    TOOL_CALL_PARSERS,
    CallDelta,
    CallFormat,
    ToolParser,
)
from jax_engine.serving.chat.tools import Tool
from jax_engine.serving.core.failures import invalid
from jax_engine.serving.core.service import RequestHandle, Sampling

# transformers takes these itself. A client must not reach them, least of all the template.
_NOT_TEMPLATE_VARIABLES = {
    *("chat_template", "conversation", "messages", "tools", "tokenize", "tokenizer_kwargs"),
    *("add_generation_prompt", "continue_final_message", "padding", "truncation", "max_length"),
    *("return_tensors", "return_dict", "return_assistant_tokens_mask"),
}
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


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

    content: str
    reasoning: str
    calls: list[CallDelta]
    finish_reason: str | None


@dataclass
class ReplyParser:
    """Runs the reasoning parser and the tool parser over one sample's deltas."""

    thoughts: ReasoningParser | None = None
    calls: ToolParser | None = None
    is_named_call: bool = False
    is_forced_call: bool = False

    def push(self, sample: CompletionOutput) -> Reply:
        reply = Reply(sample.text, "", [], sample.finish_reason)
        final = sample.finish_reason is not None
        if self.thoughts is not None:
            reply.reasoning, reply.content = self.thoughts.push(reply.content, final=final)
        if self.calls is not None:
            reply.content, reply.calls = self.calls.push(reply.content, final=final)
            if self.is_forced_call:  # Anything else is the start of a call that was cut short.
                reply.content = ""
            # OpenAI says "stop" for a call that the request asked for by name.
            if reply.finish_reason == "stop" and self.calls.calls and not self.is_named_call:
                reply.finish_reason = "tool_calls"
        return reply


async def start_chat(
    handle: RequestHandle, request: ChatRequest, sampling: Sampling, **encoding: Any
) -> tuple[OutputStream[RequestOutput], list[ReplyParser]]:
    """Starts generating. Returns the outputs, and a parser for each sample."""

    def plan() -> tuple[list[Tool], CallFormat | None, dict[str, Any] | None]:
        tools = [_read_tool(index, tool) for index, tool in enumerate(request.tools)]
        return tools, *_plan_calls(handle, request, tools, sampling.get("structured_outputs"))

    tools, style, structure = await handle.prepare(plan)
    prompt = await render(handle, request)

    markers = REASONING_PARSERS.get(handle.options.reasoning_parser or "")
    needed = [style.opener, style.closer] if style else []
    if markers is not None:
        prefill = request.continue_final_message and request.messages[-1].get("content")
        thinking = markers.after(prompt, str(prefill or ""))
        structure = structure and {**markers.grammar_fields(thinking), **structure}
        needed += [markers.start, markers.end]
    fields = {"max_tokens": None, **sampling, "structured_outputs": structure}
    if not set(needed).isdisjoint(handle.service.special_tokens.values()):
        fields |= {"skip_special_tokens": False, "spaces_between_special_tokens": False}
    stream = await handle.generate([prompt], fields, **{"add_special_tokens": False, **encoding})

    names, parallel = {tool.name for tool in tools}, request.parallel_tool_calls
    return stream, [
        ReplyParser(
            thoughts=None if markers is None else ReasoningParser(markers, thinking),
            calls=None if style is None else ToolParser(style, names, parallel=parallel),
            is_named_call=isinstance(request.tool_choice, dict),
            is_forced_call=request.tool_choice not in (None, "auto", "none"),
        )
        for _ in range(handle.sequences)
    ]


async def render(handle: RequestHandle, request: ChatRequest) -> str:
    effort = {"reasoning_effort": request.reasoning_effort} if request.reasoning_effort else {}
    variables = effort | request.chat_template_kwargs
    if reserved := variables.keys() & _NOT_TEMPLATE_VARIABLES:
        raise invalid(f"chat_template_kwargs cannot set {min(reserved)!r}", "chat_template_kwargs")
    template = str(handle.options.chat_template or handle.llm.get_tokenizer().chat_template)
    if "reasoning_effort" in variables and "reasoning_effort" not in template:
        raise invalid("this model's chat template has no reasoning_effort", "reasoning_effort")
    return await handle.llm.render_chat(
        request.messages,
        chat_template=handle.options.chat_template,
        add_generation_prompt=request.add_generation_prompt,
        continue_final_message=request.continue_final_message,
        tools=request.tools or None,
        chat_template_kwargs=variables,
        split_special_tokens=handle.options.split_special_tokens,
    )


def _read_tool(index: int, given: object) -> Tool:
    match given:
        case {"function": {"name": str(name), **function}, **rest} if (
            name and rest.get("type", "function") == "function"
        ):
            schema = function.get("parameters") or _NO_ARGUMENTS
            if isinstance(schema, dict):
                return Tool(name, {"type": "object", **schema}, bool(function.get("strict")))
    raise invalid(
        f"tools[{index}] must be a function, with a name and with a JSON schema as parameters",
        "tools",
    )


def _plan_calls(
    handle: RequestHandle, request: ChatRequest, tools: list[Tool], structure: dict[str, Any] | None
) -> tuple[CallFormat | None, dict[str, Any] | None]:
    """The style in which to look for calls, if any, and the fields of structured_outputs."""
    choice, parallel = request.tool_choice, request.parallel_tool_calls
    match choice:
        case "none":
            return None, structure
        case None | "auto":
            return _plan_optional_calls(handle, tools, structure) if tools else (None, structure)
        case {"function": {"name": str(name)}}:
            tools, parallel = [tool for tool in tools if tool.name == name][:1], False
        case _ if choice != "required":
            raise invalid("tool_choice must be none, auto, required or a function", "tool_choice")
    if not tools:
        raise invalid("tool_choice asks for a tool that is not in tools", "tool_choice")
    if structure is not None and _schema_of(structure) is None:
        raise invalid("a required tool call excludes structured_outputs", "tool_choice")
    # response_format applies to content, and a forced call has none.
    return BARE, {"grammar": grammars.forced_calls(tools, parallel=parallel)}


def _plan_optional_calls(
    handle: RequestHandle, tools: list[Tool], structure: dict[str, Any] | None
) -> tuple[CallFormat, dict[str, Any] | None]:
    if not handle.options.enable_auto_tool_choice:
        raise invalid(
            'tool_choice "auto" needs a server with --enable-auto-tool-choice and '
            "--tool-call-parser",
            "tool_choice",
        )
    style = TOOL_CALL_PARSERS[str(handle.options.tool_call_parser)]
    answer = structure and _schema_of(structure)
    if answer is not None or (structure is None and any(tool.is_strict for tool in tools)):
        added = handle.llm.get_tokenizer().get_added_vocab()
        return style, {"grammar": grammars.optional_calls(tools, style, answer, added)}
    return style, structure


def _schema_of(structure: dict[str, Any]) -> dict[str, Any] | None:
    match structure:
        case {"json": dict(schema), **others} if not others:
            return schema
        case {"json_object": True, **others} if not others:
            return {"type": "object"}
    return None
