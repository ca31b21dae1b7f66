"""/v1/responses, through OpenAI's own SDK and its types."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from jax_engine.serving.core.options import ServerOptions
from jax_engine.serving.core.response_store import ResponseStore
from tests.serving.harness import serving
from tests.serving.replies import CALL, WEATHER, scripted
from tests.support.waiting import eventually

pytestmark = pytest.mark.xdist_group("serving")

EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
TOOLS = [{"type": "function", "name": "weather", "parameters": WEATHER, "strict": False}]


def summary(response):
    def of(item):
        return item.arguments if item.type == "function_call" else item.content[0].text

    return response.status, [(item.type, item.status, of(item)) for item in response.output]


def create(served, **request):
    """The response, which must be the same when the SDK builds it from a stream; and the events."""
    whole = Response.model_validate(
        served.openai.responses.create(model="tiny", **request).to_dict()
    )
    stream = served.openai.responses.create(model="tiny", stream=True, **request)
    events = [EVENT.validate_python(event.to_dict()) for event in stream]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert summary(events[-1].response) == summary(whole)
    assert events[-1].response.usage.output_tokens_details == whole.usage.output_tokens_details
    for index, (_, _, text) in enumerate(summary(whole)[1]):
        deltas = (x.delta for x in events if x.type.endswith("delta") and x.output_index == index)
        assert "".join(deltas) == text
    return whole, events


def test_reasoning_text_and_calls_are_items(engine, for_agents):
    with scripted(engine, f"<think>Hm</think>Well.{CALL}{CALL}"):
        whole, events = create(for_agents, input="Hi", tools=TOOLS)
        with for_agents.openai.responses.stream(model="tiny", input="Hi", tools=TOOLS) as stream:
            assert summary(stream.get_final_response()) == summary(whole)
    call = "function_call", "completed", '{"city": "Oslo"}'
    items = [("reasoning", "completed", "Hm"), ("message", "completed", "Well."), call, call]
    assert summary(whole) == ("completed", items)
    assert whole.usage.output_tokens_details.reasoning_tokens == 4
    names = [event.type.removeprefix("response.") for event in events]

    def item(text, has_part=True):
        part = ["content_part.added"] * has_part, ["content_part.done"] * has_part
        inner = [*part[0], f"{text}.delta", f"{text}.done", *part[1]]
        return ["output_item.added", *inner, "output_item.done"]

    assert [x for x, before in zip(names, [None, *names], strict=False) if x != before] == [
        *["created", "in_progress", *item("reasoning_text"), *item("output_text")],
        *[*item("function_call_arguments", has_part=False) * 2, "completed"],
    ]


def test_a_later_turn_is_the_same_by_id_by_items_and_by_references(engine, for_agents):
    create = for_agents.openai.responses.create
    with scripted(engine, f"<think>Hm</think>Well.{CALL}") as prompts:
        first = create(model="tiny", instructions="Old.", input="Hi", tools=TOOLS)
        call_id = first.output[-1].call_id
        result = {"type": "function_call_output", "call_id": call_id, "output": "Rain"}
        question = {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]}
        references = [{"type": "item_reference", "id": item.id} for item in first.output]
        for request in (
            {"previous_response_id": first.id, "input": [result]},
            {"input": [question, *first.output, result]},
            {"input": [question, *references, result]},
        ):
            last = create(model="tiny", instructions="New.", **request)
    call = '{"name": "weather", "arguments": {"city": "Oslo"}}'
    assert prompts[1:] == [f"s>|New.u>|Hia>Hm|Well.{call}t>|Raina>"] * 3
    assert last.usage.input_tokens_details.cached_tokens >= 32
    assert for_agents.openai.responses.retrieve(first.id) == first


def test_a_response_belongs_to_its_key_until_it_is_deleted(for_agents):
    ours = for_agents.openai.responses
    theirs = for_agents.openai.with_options(api_key="b").responses
    kept, unstored = (
        ours.create(model="tiny", input="Hi", max_output_tokens=2, store=store).id
        for store in (True, False)
    )

    def assert_unknown(responses, name):
        for call in (responses.retrieve, responses.delete):
            with pytest.raises(openai.NotFoundError, match="is unknown"):
                call(name)
        with pytest.raises(openai.NotFoundError, match="is unknown"):
            responses.create(model="tiny", input="Hi", previous_response_id=name)

    assert_unknown(theirs, kept)
    assert_unknown(ours, unstored)
    ours.delete(kept)
    assert_unknown(ours, kept)


def test_responses_expire_and_one_too_large_is_not_stored(engine):
    with serving(engine, response_store_ttl=0.05, response_store_bytes=4000) as served:
        made = served.post("/v1/responses", input="Hi", max_output_tokens=1)
        eventually(lambda: served.fetch(f"/v1/responses/{made['id']}")[0] == 404)
        large = served.post("/v1/responses", input="Hi", metadata={"a": "b" * 4000})
    assert (made["store"], large["store"]) == (True, False)


def test_a_full_store_drops_the_same_keys_oldest():
    store = ResponseStore(ServerOptions(api_key=["a", "b"], response_store_bytes=100_000))
    store.put(1, "theirs", b"x")
    for number in range(20):
        assert store.put(0, str(number), bytes(10_000))
    assert (store.get(1, "theirs"), len(store.get(0, "16"))) == (b"x", 10_000)
    with pytest.raises(Exception, match="'15' is unknown"):
        store.get(0, "15")


def test_text_format_a_forced_tool_and_a_cut(for_agents):
    class Answer(pydantic.BaseModel):
        ok: bool

    request = {"input": "Hi", "reasoning": {"effort": "none"}, "extra_body": {"seed": 0}}
    parsed = for_agents.openai.responses.parse(model="tiny", text_format=Answer, **request)
    assert isinstance(parsed.output_parsed, Answer)
    for choice in (TOOLS[0], {"type": "allowed_tools", "mode": "required", "tools": TOOLS}):
        cut, events = create(
            for_agents, tools=TOOLS, tool_choice=choice, max_output_tokens=45, **request
        )
        assert (cut.output[0].name, cut.output[0].status) == ("weather", "incomplete")
        assert cut.incomplete_details.reason == "max_output_tokens"
        assert events[-1].type == "response.incomplete"


def test_logprobs_are_those_of_the_text(engine, for_agents):
    request = {"input": "Hi", "include": ["message.output_text.logprobs"], "top_logprobs": 2}
    with scripted(engine, "<think>Hm</think>Yes"):
        whole, events = create(for_agents, **request)
    for response in (whole, events[-1].response):
        scores = response.output[1].content[0].logprobs
        assert "".join(each.token for each in scores) == "Yes</s>"
        assert {len(each.top_logprobs) for each in scores} == {2}


def test_a_failure_in_a_stream_is_an_event(served):
    body = {"input": "a", "allowed_token_ids": [1], "min_tokens": 2, "stream": True}
    lines = served.fetch("/v1/responses", body)[1].splitlines()
    *_, error, failed = [
        EVENT.validate_python(json.loads(x[6:])) for x in lines if x[:5] == "data:"
    ]
    assert (error.type, failed.type) == ("error", "response.failed")
    assert "no token to choose" in failed.response.error.message


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tools": [{"type": "web_search"}]}, "'web_search' are not supported"),
        ({"tool_choice": {"type": "file_search"}}, "'file_search' are not supported"),
        ({"input": [{"type": "computer_call"}]}, "'computer_call' are not supported"),
        ({"input": [{"type": "function_call"}]}, "lacks a field"),
        ({"input": [{"type": "reasoning", "content": [1]}]}, "parts with text"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "'input_file'"),
        ({"input": []}, "the conversation is empty"),
        ({"background": True}, "'background' is not supported"),
        ({"conversation": "a"}, "'conversation' is not supported"),
        ({"n": 2}, "'n' is not supported"),
        ({"text": {"verbosity": "low"}}, "text.verbosity"),
        ({"input": "a b " * 300}, "maximum context length"),
    ],
)
def test_refusals(served, fields, cause):
    status, message = served.refusal("/v1/responses", {"input": "Hi", **fields})
    assert (status, cause in message) == (400, True), message
