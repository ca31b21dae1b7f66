"""/v1/messages, through Anthropic's own SDK and its types."""

import anthropic
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent

from tests.serving.replies import CALL, WEATHER, scripted

pytestmark = pytest.mark.xdist_group("serving")

EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)
TOOLS = [{"name": "weather", "input_schema": WEATHER}]
ASK = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}]}


def summary(message):
    texts = {"text": "text", "thinking": "thinking", "tool_use": "input"}
    blocks = [(block.type, getattr(block, texts[block.type])) for block in message.content]
    return blocks, message.stop_reason, message.stop_sequence


def create(served, **request):
    """The message, which must be the same when the SDK builds it from a stream."""
    request, messages = {**ASK, "max_tokens": 200, **request}, served.anthropic.messages
    whole = Message.model_validate(messages.create(**request).to_dict())
    events = [EVENT.validate_python(x.to_dict()) for x in messages.create(**request, stream=True)]
    assert [event.type for event in events[-2:]] == ["message_delta", "message_stop"]
    with messages.stream(**request) as stream:
        streamed = stream.get_final_message()
    assert summary(streamed) == summary(whole)
    assert streamed.usage.output_tokens == whole.usage.output_tokens
    return whole


def test_thinking_text_and_a_call_come_as_blocks_and_go_back(engine, for_agents):
    with scripted(engine, f"<think>Hm</think>Well.{CALL}") as prompts:
        first = create(for_agents, tools=TOOLS)
        result = {"type": "tool_result", "tool_use_id": first.content[-1].id, "is_error": True}
        answer = [
            {**result, "content": [{"type": "text", "text": "No"}]},
            {"type": "text", "text": "?"},
        ]
        turns = [
            {"role": "assistant", "content": first.content},
            {"role": "user", "content": answer},
        ]
        system = [{"type": "text", "text": "Be.", "cache_control": {"type": "ephemeral"}}]
        request = {**ASK, "messages": ASK["messages"] + turns, "system": system}
        _, later = (for_agents.anthropic.messages.create(**request, max_tokens=1) for _ in range(2))
    blocks = [("thinking", "Hm"), ("text", "Well."), ("tool_use", {"city": "Oslo"})]
    assert summary(first) == (blocks, "tool_use", None)
    call = '{"name": "weather", "arguments": {"city": "Oslo"}}'
    assert prompts[-1] == f"s>|Be.u>|Hia>Hm|Well.{call}t>|Error:\nNou>|?a>"
    count = for_agents.anthropic.messages.count_tokens(**request).input_tokens
    assert later.usage.input_tokens + later.usage.cache_read_input_tokens == count
    assert later.usage.input_tokens <= 16 < count


BROKEN = '{"name": "weather", "arguments": {"city": Oslo}}'


@pytest.mark.parametrize(
    ("script", "request_fields", "expected"),
    [
        ("Yes", {}, ([("text", "Yes")], "end_turn", None)),
        ("a, b", {"stop_sequences": [","]}, ([("text", "a")], "stop_sequence", ",")),
        ("<think>~~~", {"max_tokens": 2}, ([("thinking", "~")], "max_tokens", None)),
        (
            f"<tool_call>{BROKEN}</tool_call>",
            {"tools": TOOLS},
            ([("text", BROKEN)], "end_turn", None),
        ),
        (
            "<think>Hm</think>Yes",
            {"thinking": {"type": "adaptive", "display": "omitted"}},
            ([("text", "Yes")], "end_turn", None),
        ),
    ],
)
def test_the_ways_to_end(engine, for_agents, script, request_fields, expected):
    with scripted(engine, script):
        assert summary(create(for_agents, **request_fields)) == expected


def test_a_prefill_is_continued_and_thinking_is_switched(engine, for_agents):
    prefill = [*ASK["messages"], {"role": "assistant", "content": "It is"}]
    with scripted(engine, " so") as prompts:
        assert summary(create(for_agents, messages=prefill))[0] == [("text", " so")]
        create(for_agents, thinking={"type": "disabled"})
    assert (prompts[0], prompts[-1]) == ("u>|Hia>|It is", "u>|Hia></think>")


def test_a_budget_a_forced_tool_and_a_format(engine, for_agents):
    start, end = engine.get_tokenizer().convert_tokens_to_ids(["<think>", "</think>"])
    steering = {"seed": 0, "logit_bias": {start: 30, end: -100}}
    request = {"thinking": {"type": "enabled", "budget_tokens": 3}, "extra_body": steering}
    schema = {**WEATHER, "properties": {"city": {"const": "Oslo"}}}
    tools = [{"name": "weather", "input_schema": schema}]
    choice = {"type": "tool", "name": "weather"}
    (thought, call), reason, _ = summary(
        create(for_agents, tools=tools, tool_choice=choice, **request)
    )
    assert (thought[0], call, reason) == ("thinking", ("tool_use", {"city": "Oslo"}), "tool_use")
    wanted = {"format": {"type": "json_schema", "schema": {"const": 5}}}
    assert summary(create(for_agents, output_config=wanted, **request))[0][1] == ("text", "5")


def test_the_end_of_the_context_is_told_from_max_tokens(served):
    request = {**ASK, "max_tokens": 1000, "extra_body": {"ignore_eos": True}}
    assert (
        served.anthropic.messages.create(**request).stop_reason == "model_context_window_exceeded"
    )


def user(*blocks):
    return {"messages": [{"role": "user", "content": blocks}]}


@pytest.mark.parametrize(
    ("fields", "kind", "cause"),
    [
        ({"model": "other"}, "not_found_error", "'other' is not served"),
        ({"api_key": "c"}, "authentication_error", "API key"),
        ({"stop_sequences": ["a"] * 2000}, "request_too_large", "stop_sequences has 2000"),
        (user({"type": "text", "text": "a b " * 300}), None, "prompt is too long"),
        (user({"type": "document"}), None, "'document' is not supported"),
        (user({"type": "tool_use"}), None, "'tool_use' is not supported there"),
        ({"tools": [{"type": "web_search_20250305"}]}, None, "'web_search_20250305' are not"),
        ({"container": "a"}, None, "'container' is not supported"),
        ({"max_tokens": None}, None, "max_tokens"),
        ({"messages": []}, None, "the conversation is empty"),
    ],
)
def test_errors_have_anthropics_shape(for_agents, fields, kind, cause):
    request = {**ASK, "max_tokens": 5, **fields}
    client = for_agents.anthropic.with_options(api_key=request.pop("api_key", "a"))
    with pytest.raises(anthropic.APIStatusError, match=cause) as caught:
        client.messages.create(**request)
    assert caught.value.body["error"]["type"] == (kind or "invalid_request_error")
    if kind != "request_too_large":  # Anthropic documents it, but the SDK has no type for it.
        ErrorResponse.model_validate(caught.value.body)
    assert caught.value.request_id


def test_a_failure_in_a_stream_is_an_event(served):
    request = {**ASK, "max_tokens": 5, "extra_body": {"allowed_token_ids": [1], "min_tokens": 2}}
    with pytest.raises(anthropic.APIStatusError, match="no token to choose"):
        list(served.anthropic.messages.create(**request, stream=True))
