"""Agent frameworks with their defaults, and one conversation through every protocol."""

import asyncio
import json

import pytest

from jax_engine.client import messages
from tests.serving.harness import paced, serving
from tests.serving.replies import CALL, WEATHER, scripted
from tests.support.helpers import greedy
from tests.support.waiting import eventually

pytestmark = pytest.mark.xdist_group("serving")


def weather(city: str) -> str:
    """Gives the weather."""
    return f"Rain in {city}"


def script(prompt):
    return "<think>So</think>Wet" if "t>|Rain in Oslo" in prompt else f"<think>Hm</think>{CALL}"


@pytest.fixture
def environment(for_agents, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{for_agents.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "a")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")


def test_openai_agents(engine, environment):
    import agents

    async def run():
        tools = [agents.function_tool(weather)]
        agent = agents.Agent("a", instructions="Be.", model="tiny", tools=tools)
        settings = {"run_config": agents.RunConfig(tracing_disabled=True)}
        streamed = agents.Runner.run_streamed(agent, "Hi", **settings)
        async for _ in streamed.stream_events():
            pass
        return streamed, await agents.Runner.run(agent, "Hi", **settings)

    with scripted(engine, script) as prompts:
        assert [result.final_output for result in asyncio.run(run())] == ["Wet", "Wet"]
    assert ["a>Hm|" in prompt for prompt in prompts] == [False, True] * 2


@pytest.mark.parametrize("streams", [False, True])
def test_pydantic_ai(engine, environment, streams):
    from pydantic_ai import Agent

    async def run():
        agent = Agent("openai:tiny", instructions="Be.", tools=[weather])
        if not streams:
            return (await agent.run("Hi")).output
        async with agent.run_stream("Hi") as result:
            return await result.get_output()

    with scripted(engine, script) as prompts:
        assert asyncio.run(run()) == "Wet"
    assert len(prompts) == 2


ARGUMENTS = {"city": "Oslo"}
FUNCTION = {"name": "weather", "description": "Sky", "parameters": WEATHER}
CALLED = {"name": "weather", "arguments": json.dumps(ARGUMENTS)}
SYSTEM, QUESTION = {"role": "system", "content": "Be."}, {"role": "user", "content": "Hi"}
TURN = {"role": "assistant", "content": "Well.", "reasoning": "Hm"}
RESULT = {"role": "tool", "tool_call_id": "c", "content": "Rain"}
BODIES = {
    "/v1/chat/completions": {
        "messages": [
            *(SYSTEM, QUESTION),
            {**TURN, "tool_calls": [{"id": "c", "type": "function", "function": CALLED}]},
            RESULT,
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
        "max_tokens": 20,
    },
    "/v1/responses": {
        "instructions": "Be.",
        "input": [
            QUESTION,
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm"}]},
            {"role": "assistant", "content": "Well."},
            {"type": "function_call", "call_id": "c", **CALLED},
            {"type": "function_call_output", "call_id": "c", "output": "Rain"},
        ],
        "tools": [{"type": "function", **FUNCTION}],
        "max_output_tokens": 20,
    },
    "/v1/messages": {
        "system": "Be.",
        "messages": [
            QUESTION,
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm", "signature": "s"},
                    {"type": "text", "text": "Well."},
                    {"type": "tool_use", "id": "c", "name": "weather", "input": ARGUMENTS},
                ],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "c", "content": "Rain"}],
            },
        ],
        "tools": [{"name": "weather", "description": "Sky", "input_schema": WEATHER}],
        "max_tokens": 20,
    },
}


def test_one_conversation_gives_the_same_tokens_everywhere(engine, monkeypatch):
    template = "{# <tool_call> #}{{ tools[0] | tojson }}" + (
        "{% for m in messages %}{{ m.reasoning }}{{ m.content }}{{ m.tool_call_id }}"
        "{% for c in m.tool_calls %}{{ c.id }}{{ c.function.name }}{{ c.function.arguments.city }}"
        "{% endfor %}{% endfor %}"
    )
    runs, submit = [], engine.submit

    def recording(*arguments, on_output, **options):
        runs.append(run := [])

        def record(output):
            run[:] = (
                output.prompt_token_ids,
                [*(run[1] if run else []), *output.outputs[0].token_ids],
            )

        return submit(*arguments, on_output=record, **options)

    monkeypatch.setattr(engine, "submit", recording)
    turns = [SYSTEM, QUESTION, {**TURN, "tool_calls": [{"id": "c", **CALLED}]}, RESULT]
    tools = [messages.Tool(**{**FUNCTION, "parameters": json.dumps(WEATHER)})]
    with serving(engine, chat_template=template) as served:
        for path, body in BODIES.items():
            served.post(path, **body, temperature=0, ignore_eos=True)
        list(served.client.chat(turns, greedy(20), tools=tools))
        prompt = served.client.tokenize_chat(turns, tools=tools)
    assert runs == [[prompt, runs[0][1]]] * 4
    assert len(runs[0][1]) == 20
    assert engine.get_tokenizer().decode(prompt).endswith("false}}}Be.HiHmWell.cweatherOsloRainc")


@pytest.mark.parametrize("path", ["/v1/responses", "/v1/messages"])
def test_the_new_routes_have_the_same_protections(engine, path):
    def body(text, **fields):
        own = {"input": text} if "responses" in path else {"max_tokens": 200}
        messages = {"messages": [{"role": "user", "content": text}]} if "max_tokens" in own else {}
        return own | messages | {"ignore_eos": True} | fields

    key = {"x-api-key": "a"}
    with serving(engine, api_key=["a"], max_body_bytes=200_000) as served:
        assert served.refusal(path, body("a"))[0] == 401
        for given, status in [
            (b"{", 400),
            (b"[" * 100_000, 400),
            (body("\ud800"), 400),
            (body("a", logit_bias={"-1": 1}), 400),
            (body("a", temperature=float("nan")), 400),
            (body("a", chat_template_kwargs={"chat_template": "{{ 7 }}"}), 400),
            (body("a", structured_outputs={"regex": "("}), 400),
            (body("a", tools=[{}] * 2000), 413),
            (body("a" * 200_000), 413),
        ]:
            assert served.refusal(path, given, **key)[0] == status, str(given)[:100]
        assert served.refusal(path, body("a"), **key, **{"content-type": "text/plain"})[0] == 415
        assert served.metric("jax_engine:request_errors_total", status="413") == 2

        with paced(engine):
            with served.open(path, body("a", stream=True), **key) as response:
                response.readline()
                eventually(lambda: engine.stats.running)
            eventually(lambda: not (served.service.handles or engine.stats.used_pages))
        assert served.metric("vllm:request_success_total", finished_reason="abort") == 1
