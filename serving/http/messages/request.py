"""From a request to /v1/messages to a chat request."""

from typing import Any, Literal

import pydantic

from jax_engine.serving.core import limits
from jax_engine.serving.core.chat import ChatRequest, thinking_switches
from jax_engine.serving.core.failures import invalid
from jax_engine.serving.core.service import Service
from jax_engine.serving.http.bodies import SAMPLING, SamplingBody, read_format
from jax_engine.serving.http.encoding import Json

_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class Thinking(pydantic.BaseModel):
    """Whether the model reasons, for how long, and whether that is returned."""

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = None
    display: Literal["summarized", "omitted"] | None = None


class OutputConfig(pydantic.BaseModel, extra="forbid"):
    """The form of the answer, and the effort. "high" is the default at Anthropic."""

    format: dict[str, Any] | None = None
    effort: str | None = None


class ToolChoice(pydantic.BaseModel):
    """Which tools the model may call."""

    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class CountTokensBody(SamplingBody):
    """A request to /v1/messages/count_tokens."""

    passed_on = SAMPLING - {"n", "stop", "logprobs", "prompt_logprobs"}
    ignored = {"cache_control", "inference_geo", "speed", "user_profile_id", "workspace_id"}

    messages: list[dict[str, Any]]
    system: str | list[dict[str, Any]] = ""
    tools: list[dict[str, Any]] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    context_management: dict[str, list[dict[str, Any]]] = {}
    chat_template_kwargs: dict[str, Any] = {}

    def chat(self, service: Service) -> ChatRequest:
        if any(edit.get("keep") != "all" for edit in self.context_management.get("edits", ())):
            raise invalid("context_management's edits are not supported", "context_management")
        messages = [{"role": "system", "content": self.system}] if self.system else []
        for index, message in enumerate(self.messages):
            messages += _to_messages(f"messages[{index}]", message)
        limits.check_entries({"messages": messages})
        choice, effort, switches = self.tool_choice, self.output_config.effort, {}
        if self.thinking is not None:
            switches = dict.fromkeys(thinking_switches(service), self.thinking.type != "disabled")
            effort = "none" if self.thinking.type == "disabled" else effort
        return ChatRequest.model_construct(
            messages=messages,
            tools=[_tool(index, tool) for index, tool in enumerate(self.tools)],
            tool_choice=_CHOICES.get(choice.type, {"function": {"name": choice.name}}),
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            continue_final_message=bool(messages) and _is_prefill(messages[-1]),
            chat_template_kwargs=switches | self.chat_template_kwargs,
            reasoning_effort=None if effort == "high" else effort,
        )


class MessagesBody(CountTokensBody):
    """A request to /v1/messages."""

    max_tokens: int
    stop_sequences: list[str] = pydantic.Field([], fail_fast=True)

    def sampling(self) -> Json:
        fields = {**super().sampling(), "max_tokens": self.max_tokens, "stop": self.stop_sequences}
        if self.thinking is not None and self.thinking.budget_tokens is not None:
            fields["thinking_token_budget"] = self.thinking.budget_tokens
        return fields

    def output_format(self) -> Json:
        return read_format("output_config.format", self.output_config.format)


def _is_prefill(message: Json) -> bool:
    return message["role"] == "assistant" and bool(message["content"] and not message["tool_calls"])


def _to_messages(place: str, message: Json) -> list[Json]:
    """Each tool result is a message of its own."""
    role, content = message.get("role"), message.get("content")
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
    if not isinstance(blocks, list):
        raise invalid(f"{place}.content must be a string or a list of blocks", "messages")
    parts, thoughts, calls, results = [], [], [], []
    for block in blocks:
        match role, block:
            case _, {"type": "text" | "image"}:
                parts.append(block)
            case "assistant", {"type": "thinking", "thinking": str(thought)}:
                thoughts.append(thought)
            case "assistant", {"type": "tool_use", "id": own, "name": name, "input": dict(given)}:
                function = {"name": name, "arguments": given}
                calls.append({"id": own, "type": "function", "function": function})
            case "user", {"type": "tool_result", "tool_use_id": own}:
                results.append({"role": "tool", "tool_call_id": own, "content": _result(block)})
            case _:
                kind = block.get("type") if isinstance(block, dict) else None
                problem = "is not supported there, or lacks a field"
                raise invalid(f"{place}: a block of type {kind!r} {problem}", "messages")
    own = {"role": role, "content": parts, "reasoning": "\n\n".join(thoughts) or None}
    return results if results and not parts else [*results, {**own, "tool_calls": calls}]


def _result(block: Json) -> Any:
    """A template has no place for `is_error`, so the text says it."""
    content = block.get("content") or ""
    if not block.get("is_error"):
        return content
    is_list = isinstance(content, list)
    return [{"type": "text", "text": "Error:"}, *content] if is_list else f"Error: {content}"


def _tool(index: int, tool: Json) -> Json:
    if (kind := tool.get("type")) not in (None, "custom"):
        raise invalid(f"tools[{index}]: tools of type {kind!r} are not supported", "tools")
    function = {**tool, "parameters": tool.get("input_schema")}
    keys = "name", "description", "parameters", "strict", "input_examples"
    return {
        "type": "function",
        "function": {key: function[key] for key in keys if function.get(key)},
    }
