"""Reasoning and tool calls: the readers alone, and then through a server."""

import json
import re

import jsonschema
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from openai.lib.streaming.chat import ChatCompletionStreamState

from jax_engine.client import messages
from jax_engine.serving.chat.call_formats import TOOL_CALL_PARSERS
from jax_engine.serving.chat.parser import ReplyParser
from jax_engine.serving.chat.reasoning import REASONING_PARSERS, Thinking
from tests.serving.harness import generate_request, serving
from tests.serving.replies import every_cut, read
from tests.support.fuzzing import fuzz
from tests.support.helpers import seeded

pytestmark = pytest.mark.xdist_group("serving")

THINK = REASONING_PARSERS["qwen3"]
TRICKY = '{"s": "a \\" } </tool_call> \\\\", "o": {"l": [1, {}]}}'


def tagged(text):
    return f"<tool_call>\n{text}\n</tool_call>"


def read_calls(parser, pieces, parallel=True):
    tags = REASONING_PARSERS["openai_gptoss"] if parser == "openai" else None
    tools = {"f": {}, "g": {"properties": {"a": {"type": "string"}}}}
    reader = ReplyParser(tags, formats=TOOL_CALL_PARSERS[parser], tools=tools, parallel=parallel)
    return read(reader, pieces)[1:]


def read_thought(thinking, pieces):
    return read(ReplyParser(THINK, thinking), pieces)[:2]


F, G = '{"name": "f", "arguments": {"a": 1}}', '{"name": "g", "parameters": {}}'
BOTH = [("f", '{"a": 1}'), ("g", "{}")]
SAME = object()
CALLS = [
    ("hermes", f"Let me see.\n{tagged(F)}\n{tagged(G)}\n", "Let me see.", BOTH),
    ("hermes", tagged(f'{{"name": "f", "arguments": {TRICKY}}}'), "", [("f", TRICKY)]),
    ("hermes", tagged('{"arguments": {"a": 1}, "name": "f"}') + " Done", " Done", BOTH[:1]),
    ("hermes", tagged('{"name": "h"}'), "", [("h", "{}")]),
    ("hermes", tagged('{"name": "f", "arguments": "{\\"a\\": 1}"}'), "", BOTH[:1]),
    ("hermes", tagged(F[:-1]) + tagged(G), "", BOTH),
    ("hermes", '<tool_call>{"name": "f", "arguments": {"a', "", [("f", '{"a')]),
    ("hermes", tagged("no JSON"), SAME, []),
    ("hermes", tagged('{"name": f}'), SAME, []),
    ("hermes", f"a < b <<tool {F} </tool_call> <tool_ca", SAME, []),
    ("llama3_json", f"<|python_tag|>{F}; {G}", "", BOTH),
    ("llama3_json", f" [{F},\n{G}]", "", BOTH),
    ("llama3_json", '{"type": "function", "name": "g", "parameters": {}}', "", BOTH[1:]),
    ("llama3_json", '{"name": "Ada", "parameters": {}}', SAME, []),
    ("llama3_json", '{"name": "f", "age": 3}', SAME, []),
    ("llama3_json", f"[1, 2]; see {F} ", SAME, []),
    ("llama3_json", f"{F} [1] ", " [1] ", BOTH[:1]),
    ("qwen3_xml", "<function=f>\n<parameter=a>\n1\n</parameter>\n</function>", "", BOTH[:1]),
    ("qwen3_xml", "<tool_call>\n<function=g>\n<parameter=a>\n1", "", [("g", '{"a": "1')]),
    ("qwen3_xml", "<tool_call>\n<function=f> is how a call starts", SAME, []),
    ("qwen3_xml", tagged(F), SAME, []),
    ("glm45", "<tool_call>not a call</tool_call>", SAME, []),
    (
        "glm45",
        "<tool_call>f<arg_key>a</arg_key><arg_value>NaN</arg_value></tool_call>",
        "",
        [("f", '{"a": "NaN"}')],
    ),
    (
        "gemma4",
        '<|tool_call>call:f{"a": "b", c: None}<tool_call|>',
        "",
        [("f", '{"a": "b", "c": null}')],
    ),
    ("gemma4", "<|tool_call>call:{}<tool_call|>", SAME, []),
    ("mistral", f'[TOOL_CALLS][{F[:-1]}, "id": "abcdefghi"}}, {G}]', "", BOTH),
    ("mistral", '[TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{"a": 1}[TOOL_CALLS]g{}', "", BOTH),
    ("mistral", "[TOOL_CALLS] [1] [TOOL_CALLS]f[ARGS]", SAME, []),
    ("granite", f"<|tool_call|>[{F}, {G}]", "", BOTH),
    (
        "kimi_k2",
        "So.<|tool_calls_section_begin|><|tool_call_begin|>functions.f:0"
        '<|tool_call_argument_begin|>{"a": 1}<|tool_call_end|> <|tool_call_begin|>functions.g:1'
        "<|tool_call_argument_begin|>{}<|tool_call_end|><|tool_calls_section_end|>",
        "So.",
        BOTH,
    ),
    (
        "olmo3",
        "<function_calls>f(a='(', b=True)</function_calls>",
        "",
        [("f", '{"a": "(", "b": true}')],
    ),
    ("olmo3", "<function_calls>f(1) f(a=open('x'))</function_calls>", SAME, []),
    (
        "openai",
        "<|channel|>commentary<|message|>So.<|end|><|start|>assistant<|channel|>commentary "
        'to=functions.f <|constrain|>json<|message|>{"a": 1}<|call|>',
        "So.",
        BOTH[:1],
    ),
    ("openai", '<|channel|>analysis to=functions.f<|channel|>x<|message|>{"a": 1}', "", BOTH[:1]),
    ("openai", "<|channel|>commentary to=functions.f<|message|>no JSON", "no JSON", []),
    ("openai", "<|channel|>final It has no message tag.", SAME, []),
    ("openai", "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>fin", "", []),
]


@pytest.mark.parametrize(("parser", "text", "content", "calls"), CALLS, ids=range(len(CALLS)))
def test_calls_are_found_wherever_the_text_is_cut(parser, text, content, calls):
    expected = text if content is SAME else content, calls
    for pieces in every_cut(text):
        assert read_calls(parser, pieces) == expected


TEXT_TOOL = {"f": {"properties": {"text": {"type": "string"}}}}


@pytest.mark.parametrize(
    ("parser", "start"),
    [
        ("hermes", '<tool_call>{"name": "f", "arguments": {"text": "lo'),
        ("qwen3_coder", "<tool_call>\n<function=f>\n<parameter=text>\nlo"),
        ("gemma4", '<|tool_call>call:f{text:<|"|>lo'),
    ],
)
def test_arguments_come_before_the_call_ends(parser, start):
    reader = ReplyParser(formats=TOOL_CALL_PARSERS[parser], tools=TEXT_TOOL)
    [first], [more] = (reader.push(piece, final=False) for piece in (start, "ng"))
    assert (first.call.name, first.text, more.text) == ("f", '{"text": "lo', "ng")


def test_without_parallel_calls_only_the_first_is_kept():
    assert read_calls("hermes", tagged(F) + tagged(G), parallel=False) == ("", BOTH[:1])


MARKERS = ["<tool_call>", "</tool_call>", "<|python_tag|>", "<think>", "</think>"]
MARKERS += ["<function=f>", "<parameter=a>", "</parameter>", "<arg_key>", '<|"|>', "f(", ")"]
MARKERS += [
    text.format(name="g", id=0)
    for formats in TOOL_CALL_PARSERS.values()
    for each in formats
    for text in (each.start + each.head, each.tail + each.end)
]
STRINGS = st.sampled_from(["f", "g", "", "\ud800", "</tool_call>"]) | st.text(max_size=3)
VALUES = st.recursive(
    STRINGS | st.none() | st.floats(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(STRINGS, inner, max_size=2),
    max_leaves=4,
)
OBJECTS = st.fixed_dictionaries(
    {"name": STRINGS | VALUES}, optional=dict.fromkeys(("arguments", "parameters", "id"), VALUES)
).map(json.dumps)
PIECES = OBJECTS | OBJECTS.map(tagged) | st.sampled_from([F, G, *MARKERS, *'{}[]",;<\\ \n'])
REPLIES = st.lists(
    PIECES | st.text(max_size=3) | st.builds(lambda a, end: a[:end], PIECES, st.integers(1, 30)),
    max_size=8,
).map("".join)


@fuzz
@given(st.sampled_from([*TOOL_CALL_PARSERS]), REPLIES, st.booleans())
@example("hermes", tagged('{"name": "\\ud800", "arguments": {}}'), True)
@example("hermes", tagged('{"name": "f", "arguments": ["\\ud800"]}'), True)
@example("hermes", tagged('{"name": "f", "arguments": "\\ud800"}'), True)
def test_any_reply_gives_calls_or_its_own_text(parser, text, parallel):
    content, calls = whole = read_calls(parser, [text], parallel)
    assert read_calls(parser, list(text), parallel) == whole
    assert calls or content == text or parser == "openai"  # Whose headers are no content.
    for name, arguments in calls:  # A protobuf takes only valid Unicode.
        assert messages.ToolCall(name=name, arguments=arguments).name


@fuzz
@given(st.sampled_from(Thinking), REPLIES)
def test_any_reply_is_parted_with_no_loss(thinking, text):
    thought, answer = whole = read_thought(thinking, [text])
    assert read_thought(thinking, list(text)) == whole
    opener, closer = r"(\s*<think>)?", r"(</think>\n*)?"
    assert re.fullmatch(opener + re.escape(thought) + closer + re.escape(answer), text)


@pytest.mark.parametrize(
    ("thinking", "text", "expected"),
    [
        (Thinking.OPTIONAL, "\n<think>a </th b</think>\n\n c\n", ("a </th b", " c\n")),
        (Thinking.OPTIONAL, " <thin> and <think>a</think>", ("", " <thin> and <think>a</think>")),
        (Thinking.OPTIONAL, "<think>cut off </thi", ("cut off </thi", "")),
        (Thinking.OPTIONAL, "<thi", ("", "<thi")),
        (Thinking.OPEN, "a</think>b</think>", ("a", "b</think>")),
        (Thinking.OPEN, "<think>a</think>b", ("a", "b")),
        (Thinking.OVER, "\n<think>a</think>", ("", "\n<think>a</think>")),
    ],
)
def test_thinking_is_parted_wherever_the_text_is_cut(thinking, text, expected):
    for pieces in every_cut(text):
        assert read_thought(thinking, pieces) == expected


def test_only_the_end_of_a_prompt_opens_a_thought():
    assert THINK.after("user: <think> what? assistant:") is Thinking.OPTIONAL
    assert THINK.after("assistant:<think>\n") is Thinking.OPEN
    assert THINK.after("assistant:<think>\n\n</think>\n\n") is Thinking.OVER
    assert THINK.after("assistant:<think>So", own_words="<think>So") is Thinking.OPEN


SCHEMAS = {
    name: {
        "$defs": {"Value": {"enum": values}},  # The same name means something else in each tool.
        "type": "object",
        "properties": {"x": {"$ref": "#/$defs/Value"}},
        "required": ["x"],
        "additionalProperties": False,
    }
    for name, values in (("f", ["a", "b"]), ("g", [1, 2]))
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": schema, "strict": True}}
    for name, schema in SCHEMAS.items()
]
ASK = [{"role": "user", "content": "Hi"}]
TEMPLATE = "{{ messages | tojson }} assistant:{{ ending }}"


@pytest.fixture(scope="module")
def agent(engine):
    options = {"enable_auto_tool_choice": True, "tool_call_parser": "hermes"}
    with serving(engine, reasoning_parser="qwen3", chat_template=TEMPLATE, **options) as served:
        yield served


def ask(served, *, ending="</think>", extra=(), **request):
    """The choices, which must be the same when the SDK puts them together from a stream."""

    def summary(choice):
        message = choice.message
        calls = [(c.function.name, c.function.arguments) for c in message.tool_calls or ()]
        return getattr(message, "reasoning", None), message.content or None, calls

    request = {"model": "tiny", "messages": ASK, "seed": 0, **request}
    request["extra_body"] = {"chat_template_kwargs": {"ending": ending}, **dict(extra)}
    choices = served.openai.chat.completions.create(**request).choices
    state = ChatCompletionStreamState()
    for chunk in served.openai.chat.completions.create(**request, stream=True):
        state.handle_chunk(chunk)
    streamed = state.current_completion_snapshot.choices
    assert [(*summary(c), c.finish_reason) for c in streamed] == [
        (*summary(c), c.finish_reason) for c in choices
    ]
    return [(*summary(choice), choice.finish_reason) for choice in choices]


def assert_valid(calls):
    assert calls
    for name, arguments in calls:
        jsonschema.validate(json.loads(arguments), SCHEMAS[name])


def bias(engine, **amounts):
    ids = engine.get_tokenizer().get_vocab()
    names = {"think": "<think>", "end": "</think>", "call": "<tool_call>", "eos": "</s>"}
    return {str(ids[names[name]]): amount for name, amount in amounts.items()}


def test_a_named_tool_is_called(agent):
    choice = {"type": "function", "function": {"name": "g"}}
    [(_, content, calls, reason)] = ask(agent, tools=TOOLS, tool_choice=choice)
    assert (content, [name for name, _ in calls], reason) == (None, ["g"], "stop")
    assert_valid(calls)


@pytest.mark.parametrize("parallel", [True, False])
def test_required_calls(agent, parallel):
    request = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": parallel}
    done = [each for each in ask(agent, n=8, **request) if each[3] != "length"]
    for _, content, calls, reason in done:
        assert (content, reason) == (None, "tool_calls")
        assert_valid(calls)
    assert (max(len(calls) for _, _, calls, _ in done) > 1) == parallel


def test_auto_reads_what_the_model_writes(agent):
    # The grammar stands in for a model that knows the style. The tags are tokens of their own.
    lark = " ".join(f"<tool_call> {json.dumps(call)} </tool_call>" for call in (F, G))
    loose = [{"type": "function", "function": {"name": name}} for name in "fg"]
    script = {"structured_outputs": {"grammar": f'start: "Well. " {lark}'}}
    assert ask(agent, tools=loose, extra=script) == [(None, "Well.", BOTH, "tool_calls")]
    [(_, content, calls, reason)] = ask(agent, tools=loose, tool_choice="none", extra=script)
    assert (F in content, calls, reason) == (True, [], "stop")


@pytest.mark.parametrize("parser", ["hermes", "llama3_json"])
def test_auto_holds_strict_tools_to_their_schemas(engine, parser):
    brace = {str(engine.get_tokenizer().get_vocab()["{"]): 9}
    request = {"tools": TOOLS, "n": 6, "logit_bias": bias(engine, call=6, eos=6) | brace}
    with serving(engine, enable_auto_tool_choice=True, tool_call_parser=parser) as served:
        done = [calls for _, _, calls, reason in ask(served, **request) if reason == "tool_calls"]
        assert_valid([call for calls in done for call in calls])
        # With a response_format, a reply is either.
        wanted = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"const": 5}}}
        for leaning, expected in ((12, (None, "tool_calls")), (-100, ("5", "stop"))):
            biases = bias(engine, eos=20, call=leaning) | dict.fromkeys(brace, leaning)
            replies = ask(served, **request | {"response_format": wanted, "logit_bias": biases})
            assert {(content, reason) for _, content, _, reason in replies} == {expected}


@pytest.mark.parametrize("ending", ["<think>\n", ""])
def test_a_grammar_starts_after_the_thought(engine, agent, ending):
    request = {"ending": ending, "n": 4, "logit_bias": bias(engine, think=30, end=5)}
    replies = ask(agent, extra={"guided_choice": ["yes"]}, **request)
    assert {(content, reason) for _, content, _, reason in replies} == {("yes", "stop")}
    assert any(thought for thought, *_ in replies)
    request |= {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    for thought, content, calls, _ in ask(agent, **request):
        assert_valid(calls)
        assert content is None
        assert "name" not in (thought or "")


def test_a_grammar_holds_when_the_model_does_not_think(engine, agent):
    request = {"ending": "", "logit_bias": bias(engine, think=-100)}
    assert ask(agent, extra={"guided_choice": ["yes"]}, **request) == [(None, "yes", [], "stop")]


def test_a_router_chooses_where_its_grammar_starts(engine, agent):
    tokenizer = engine.get_tokenizer()

    def text(**fields):
        biases = {int(token): amount for token, amount in bias(engine, end=50).items()}
        ids = tokenizer.encode("a<think>\n")
        request = generate_request(ids, regex="yes", logit_bias=biases, seed=0, **fields)
        return tokenizer.decode(list(next(agent.vllm.Generate(request)).complete.output_ids))

    assert text().replace("\n", "") == "</think>yes</s>"
    assert text(grammar_from_first_token=True) == "yes</s>"


def test_a_reply_goes_back_into_the_template_as_objects(engine, agent):
    create = agent.openai.chat.completions.create
    request = {"model": "tiny", "tools": TOOLS[:1], "seed": 0, "parallel_tool_calls": False}
    extra = {"chat_template_kwargs": {"ending": "</think>"}}
    reply = create(messages=ASK, tool_choice="required", extra_body=extra, **request).choices[0]
    answer = {"role": "tool", "tool_call_id": reply.message.tool_calls[0].id, "content": "7"}
    ids = agent.post("/tokenize", messages=[reply.message.model_dump(), answer])["tokens"]
    sent, _ = json.loads(engine.get_tokenizer().decode(ids).removesuffix(" assistant:"))
    jsonschema.validate(sent["tool_calls"][0]["function"]["arguments"], SCHEMAS["f"])


def test_our_grpc_service_has_thoughts_and_calls_too(engine, agent):
    tools = [messages.Tool(name="g", parameters=json.dumps(SCHEMAS["g"]))]
    params = seeded(1, None, ignore_eos=False, logit_bias=bias(engine, end=4))
    opened = {"ending": "<think>"}
    chunks = list(
        agent.client.chat(ASK, params, tools=tools, tool_name="g", chat_template_kwargs=opened)
    )
    pieces = [piece for chunk in chunks for piece in chunk.tool_calls]
    assert_valid([(pieces[0].name, "".join(piece.arguments for piece in pieces))])
    assert "".join(chunk.reasoning for chunk in chunks)
    assert not "".join(chunk.text for chunk in chunks)


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools_are_the_only_ones_called(engine, agent, mode):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": TOOLS[1:]}}
    request = {"tools": TOOLS, "n": 6, "logit_bias": bias(engine, call=9, eos=6)}
    replies = ask(agent, tool_choice=choice, parallel_tool_calls=False, **request)
    assert {name for _, _, calls, _ in replies for name, _ in calls} == {"g"}

    tools = [messages.Tool(name=name, parameters=json.dumps(SCHEMAS[name])) for name in "fg"]
    params = seeded(1, 60, n=6, ignore_eos=False, logit_bias=request["logit_bias"])
    options = {"chat_template_kwargs": {"ending": "</think>"}, "tool_choice": mode}
    chunks = agent.client.chat(ASK, params, tools=tools, allowed_tools=["g"], **options)
    assert {call.name for chunk in chunks for call in chunk.tool_calls} == {"g", ""}


def test_a_forced_call_is_in_the_models_own_format(engine):
    template = "{{ messages[0].content }}{# <function= #}"
    with serving(engine, chat_template=template) as served:
        body = {"messages": ASK, "tools": TOOLS[:1], "tool_choice": TOOLS[0], "seed": 0}
        [choice] = served.post("/v1/chat/completions", **body, return_token_ids=True)["choices"]
    value = json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"])["x"]
    assert engine.get_tokenizer().decode(choice["token_ids"]) == (
        f"<tool_call>\n<function=f>\n<parameter=x>\n{value}\n</parameter>\n</function>\n"
        "</tool_call></s>"
    )


@pytest.mark.parametrize("ending", ["<think>\n", ""])
@pytest.mark.parametrize("budget", [0, 5])
def test_a_budget_ends_the_thought(engine, agent, ending, budget):
    start, end = engine.get_tokenizer().convert_tokens_to_ids(["<think>", "</think>"])
    request = {"messages": ASK, "chat_template_kwargs": {"ending": ending}, "seed": 0, "n": 2}
    request |= {"logit_bias": bias(engine, think=30, end=-100, eos=-100), "guided_choice": ["yes"]}
    request |= {"thinking_token_budget": budget, "return_token_ids": True}
    for choice in agent.post("/v1/chat/completions", **request)["choices"]:
        thought = choice["token_ids"][not ending : choice["token_ids"].index(end)]
        assert budget <= len(thought) <= budget + 3  # The grammar has a character finished.
        assert (choice["token_ids"][0] == start, choice["message"]["content"]) == (
            not ending,
            "yes",
        )


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, "on None 7"),
        ({"reasoning_effort": "none"}, "off None 7"),
        ({"reasoning_effort": "low", "chat_template_kwargs": {"x": 8}}, "on low 8"),
        (
            {"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}},
            "off low 7",
        ),
    ],
)
def test_effort_and_defaults_reach_the_template(engine, fields, expected):
    template = "{{ 'on' if enable_thinking else 'off' }} {{ reasoning_effort or None }} {{ x }}"
    defaults = {"enable_thinking": True, "x": 7}
    with serving(engine, chat_template=template, default_chat_template_kwargs=defaults) as served:
        ids = served.post("/tokenize", messages=ASK, **fields)["tokens"]
    assert engine.get_tokenizer().decode(ids) == expected


def test_a_structural_tag_holds_on_both_protocols(engine, served):
    tag = {"begin": "<tool_call>f", "schema": SCHEMAS["f"], "end": "</tool_call>"}
    structure = {"type": "structural_tag", "structures": [tag], "triggers": ["<tool_call>"]}
    biases = bias(engine, call=30)
    fields = {"prompt": "a", "seed": 0, "max_tokens": 40, "logit_bias": biases}
    text = served.post("/v1/completions", **fields, response_format=structure)["choices"][0]["text"]
    assert_valid([("f", re.match(r"(?s)<tool_call>f(.*?)</tool_call>", text)[1])])
    fields |= {"logit_bias": {int(token): amount for token, amount in biases.items()}}
    request = generate_request(**fields, temperature=1, structural_tag=json.dumps(structure))
    ids = list(next(served.vllm.Generate(request)).complete.output_ids)
    assert engine.get_tokenizer().decode(ids) == text
