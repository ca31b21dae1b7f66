"""From a request to /v1/responses to a chat request."""

from collections.abc import Callable
from typing import Any, Literal

import pydantic

from jax_engine.serving.core import limits
from jax_engine.serving.core.chat import ChatRequest
from jax_engine.serving.core.failures import invalid
from jax_engine.serving.http.bodies import SAMPLING, SamplingBody, read_format
from jax_engine.serving.http.encoding import Json

LOGPROBS = "message.output_text.logprobs"


class _Strict(pydantic.BaseModel):
    """A part of a request, whose unknown fields are refused."""

    model_config = pydantic.ConfigDict(extra="forbid")


class Reasoning(_Strict):
    """The reasoning is returned whole, so a request for its summary needs nothing more."""

    effort: str | None = None
    summary: str | None = None
    generate_summary: str | None = None
    context: Literal["auto"] | None = None


class Text(_Strict):
    """The form of the answer."""

    format: dict[str, Any] | None = None
    verbosity: Literal["medium"] | None = None


class ResponsesBody(SamplingBody):
    """A request to /v1/responses."""

    passed_on = SAMPLING - {"n", "max_tokens", "logprobs", "prompt_logprobs"}
    ignored = {
        "stream_options",
        "client_metadata",
        "max_tool_calls",
    }  # The last is for hosted tools.

    input: str | list[dict[str, Any]] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    metadata: dict[str, str] = {}
    tools: list[dict[str, Any]] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    text: Text = Text()
    max_output_tokens: int | None = None
    top_logprobs: int = 0
    include: list[str] = []
    truncation: Literal["disabled", "auto"] = "disabled"
    chat_template_kwargs: dict[str, Any] = {}

    def sampling(self) -> Json:
        logprobs = self.top_logprobs if LOGPROBS in self.include or self.top_logprobs else None
        return {**super().sampling(), "max_tokens": self.max_output_tokens, "logprobs": logprobs}

    def output_format(self) -> Json:
        return read_format("text.format", self.text.format)

    def chat(self, messages: list[Json]) -> ChatRequest:
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        return ChatRequest.model_construct(
            messages=system + messages,
            tools=[_tool(f"tools[{index}]", tool) for index, tool in enumerate(self.tools)],
            tool_choice=_tool_choice(self.tool_choice),
            parallel_tool_calls=self.parallel_tool_calls,
            chat_template_kwargs=self.chat_template_kwargs,
            reasoning_effort=self.reasoning.effort,
        )


def is_reference(item: Json) -> bool:
    return item.get("type") == "item_reference" or item.keys() == {"id"}


def to_messages(given: str | list[Json], find_item: Callable[[str], Json]) -> list[Json]:
    """A turn's reasoning, text and calls are items of their own, and become one message."""
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    limits.check_entries({"messages": items})
    messages: list[Json] = []

    def assistant(*later_keys: str) -> Json:
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or any(map(last.get, later_keys)):
            messages.append({"role": "assistant"})
        return messages[-1]

    for index, item in enumerate(items):
        item = find_item(str(item.get("id"))) if is_reference(item) else item
        kind = item.get("type") or "message"
        match kind, item:
            case "message", {"role": "assistant", "content": content}:
                assistant("content")["content"] = content
            case "message", {"role": role, "content": content}:
                messages.append({"role": role, "content": content})
            case "reasoning", _:
                if text := _text_of(index, item.get("content") or item.get("summary") or []):
                    assistant("reasoning", "content", "tool_calls")["reasoning"] = text
            case "function_call", {"call_id": call_id, "name": name, "arguments": arguments}:
                function = {"name": name, "arguments": arguments}
                call = {"id": call_id, "type": "function", "function": function}
                assistant().setdefault("tool_calls", []).append(call)
            case "function_call_output", {"call_id": call_id, "output": output}:
                messages.append({"role": "tool", "tool_call_id": call_id, "content": output})
            case "message" | "function_call" | "function_call_output", _:
                raise invalid(f"input[{index}] lacks a field that a {kind} needs", "input")
            case _:
                raise invalid(f"input[{index}]: items of type {kind!r} are not supported", "input")
    return messages


def _text_of(index: int, parts: Any) -> str:
    try:
        return "\n\n".join(part["text"] for part in parts)
    except (TypeError, KeyError):
        raise invalid(f"input[{index}] must have a list of parts with text", "input") from None


def _tool(place: str, tool: Any) -> Json:
    if (kind := tool.get("type") if isinstance(tool, dict) else None) != "function":
        raise invalid(f"{place}: tools of type {kind!r} are not supported, only functions", "tools")
    keys = "name", "description", "parameters", "strict"
    return {"type": "function", "function": {key: tool[key] for key in keys if tool.get(key)}}


def _tool_choice(choice: Any) -> Any:
    match choice:
        case {"type": "allowed_tools", "tools": list(tools)}:
            allowed = [_tool(f"tool_choice.tools[{n}]", each) for n, each in enumerate(tools)]
            return {"allowed_tools": {"mode": choice.get("mode", "auto"), "tools": allowed}}
        case dict():
            return _tool("tool_choice", choice)
    return choice
