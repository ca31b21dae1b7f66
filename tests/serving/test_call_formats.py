"""Each family's calls, against its published chat template. TRL ships those."""

import importlib.util
import json
import random
from pathlib import Path

import jsonschema
import numpy as np
import pytest
from transformers import AutoTokenizer

from jax_engine import StructuredOutputsParams
from jax_engine.inputs.chat import render_chat, template_options
from jax_engine.requests.grammar.compiler import GrammarCompiler
from jax_engine.serving.chat import tools as tags
from jax_engine.serving.chat.call_formats import TOOL_CALL_PARSERS, words
from jax_engine.serving.chat.parser import Parsers, ReplyParser
from jax_engine.serving.chat.reasoning import Thinking
from tests.serving.replies import every_cut, read
from tests.support import tiny_models

TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
# A template's parsers, and what ends its turn.
FAMILIES = {
    "qwen2_5": ("hermes", None, "<|im_end|>"),
    "qwen3": ("hermes", "qwen3", "<|im_end|>"),
    "qwen3_coder": ("qwen3_coder", None, "<|im_end|>"),
    "qwen3_5_think": ("qwen3_coder", "qwen3", "<|im_end|>"),
    "qwen3_6": ("qwen3_coder", "qwen3", "<|im_end|>"),
    "llama3_1": ("llama3_json", None, "<|eot_id|>"),
    "llama3_2": ("llama3_json", None, "<|eot_id|>"),
    "mistral_medium_3_5": ("mistral", "mistral", "</s>"),
    "gemma4_v5": ("gemma4", "gemma4", "<|tool_response>"),
    "glm4moe": ("glm45", "qwen3", "<|observation|>"),
    "glm4_7": ("glm47", "qwen3", "<|observation|>"),
    "deepseekv3": ("deepseek_v3", "qwen3", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
    "deepseekv3_v5": ("deepseek_v31", "qwen3", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
    "gptoss": ("openai", "openai_gptoss", "<|call|>"),
    "olmo3_instruct": ("olmo3", None, "<|im_end|>"),
}
ONE_CALL = ("llama3_1", "llama3_2", "gptoss")
POINT = {"type": "object", "properties": {"x": {"type": "number"}, "y": {"enum": ["a", None]}}}
PROPERTIES = {
    "code": {"type": "string", "maxLength": 40},
    "count": {"type": "integer"},
    "digits": {"type": "string", "pattern": "^[0-9]{1,4}$"},
    "flag": {"type": "boolean"},
    "maybe": {"anyOf": [{"enum": ["on", "off"]}, {"type": "null"}]},
    "points": {"type": "array", "items": {"$ref": "#/$defs/Point"}, "maxItems": 2},
}
SCHEMAS = {
    "run.code": {
        "$defs": {"Point": {**POINT, "additionalProperties": False}},
        "properties": PROPERTIES,
        "required": ["code", "digits"],
    },
    "run": {"properties": {}},
}
SCHEMAS = {k: {"type": "object", "additionalProperties": False, **v} for k, v in SCHEMAS.items()}
CODE = ' if a < b:\n\tsay("é東\\", {[1]})\n'
ARGUMENTS = {"code": CODE, "count": -3, "digits": "0750", "flag": True, "maybe": None}
CALLS = [("run.code", ARGUMENTS | {"points": [{"x": 1.5, "y": "a"}, {}]}), ("run", {})]
TOOLS = [tags.Tool(name, schema, is_strict=True) for name, schema in SCHEMAS.items()]
FORMATS = {name: formats[0] for name, formats in TOOL_CALL_PARSERS.items()}
FORMATS = {name: each for name, each in FORMATS.items() if name[-1] != "4" or name == "gemma4"}
FORMATS["mistral, as a list"] = TOOL_CALL_PARSERS["mistral"][-1]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    """It has a special token for each format's tags, as the real ones do."""
    folder = tiny_models.write_tokenizer(
        tmp_path_factory.mktemp("formats"), tiny_models.byte_level_tokenizer()
    )
    tokenizer = AutoTokenizer.from_pretrained(folder)
    texts = (x.start + x.head + x.tail + x.end for own in TOOL_CALL_PARSERS.values() for x in own)
    marks = {word for text in texts for word in words(text) if word[0] + word[-1] in ("<>", "[]")}
    marks |= {'<|"|>', "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"}
    tokenizer.add_tokens(sorted(marks - {"</function>"}), special_tokens=True)
    return tokenizer


@pytest.fixture(scope="module")
def compiler(tokenizer):
    return GrammarCompiler(tokenizer, len(tokenizer), [tiny_models.EOS])


def matcher_for(compiler, format):
    grammar = compiler.find(StructuredOutputsParams(structural_tag=json.dumps({"format": format})))
    compiler.build(grammar)
    grammar.check()
    return grammar.matcher.deep_copy()


def conversation(tokenizer, family, calls, thought=None):
    """Its text, with the results of the calls, by the path that the server takes."""
    made = [
        {"id": f"call_{n}", "type": "function", "function": {"name": k, "arguments": json.dumps(v)}}
        for n, (k, v) in enumerate(calls)
    ]
    messages = [
        {"role": "user", "content": "QUESTION"},
        {"role": "assistant", "reasoning": thought, "tool_calls": made},
        *({"role": "tool", "tool_call_id": x["id"], "content": f"<{x['id']}>"} for x in made),
    ]
    functions = [{"name": k, "description": "", "parameters": v} for k, v in SCHEMAS.items()]
    tools = [{"type": "function", "function": function} for function in functions]
    template = (TEMPLATES / f"{family}.jinja").read_text()

    def render(messages):
        options = template_options(template, True, False, tools, {"enable_thinking": True})
        return render_chat(tokenizer, messages, options, has_room=lambda _: True)

    return render(messages[:1]), render(messages)


def reply_of(tokenizer, family, calls, thought=None):
    """The prompt, and what the model would write after it."""
    prompt, whole = conversation(tokenizer, family, calls, thought)
    if not whole.startswith(prompt):  # Some leave an open thought out of the history.
        prompt = prompt.removesuffix("\n").removesuffix("<think>")
    assert whole.startswith(prompt)
    return prompt, whole.removeprefix(prompt).partition(FAMILIES[family][2])[0]


@pytest.mark.parametrize("family", FAMILIES)
def test_calls_as_the_template_writes_them_parse_back(tokenizer, family):
    parsers = Parsers.choose((TEMPLATES / f"{family}.jinja").read_text(), "auto", "auto")
    assert (parsers.tool_calls, parsers.reasoning) == FAMILIES[family][:2]
    calls = CALLS[: 1 if family in ONE_CALL else 2]
    prompt, text = reply_of(tokenizer, family, calls, "THOUGHT")
    thinking = parsers.tags.after(prompt) if parsers.tags else Thinking.OVER
    for pieces in every_cut(text):
        formats = TOOL_CALL_PARSERS[parsers.tool_calls]
        thought, content, found = read(
            ReplyParser(parsers.tags, thinking, formats, SCHEMAS), pieces
        )
        assert (thought.strip(), content) == ("THOUGHT" * ("THOUGHT" in text), "")
        assert [(name, json.loads(arguments)) for name, arguments in found] == calls


@pytest.mark.parametrize("family", FAMILIES)
def test_parallel_calls_and_their_results_all_reach_the_template(tokenizer, family):
    _, text = conversation(tokenizer, family, [("first", {"a": 1}), ("second", {"b": 2})])
    places = [text.index(word) for word in ("first", "<call_0>", "second", "<call_1>")]
    assert places == sorted(places) or family not in ONE_CALL


# gpt-oss's template writes a header in another order than the model does.
@pytest.mark.parametrize("family", sorted({*FAMILIES} - {"gptoss"}))
def test_the_grammar_allows_what_the_template_writes(tokenizer, compiler, family):
    format = Parsers.choose((TEMPLATES / f"{family}.jinja").read_text(), None, None).call_format
    # Qwen's older templates write Python's words for these, which the grammar does not allow.
    arguments = {k: v for k, v in CALLS[0][1].items() if k not in ("flag", "maybe")}
    calls = [("run.code", arguments), ("run.code", {"code": "", "digits": "1"})]
    _, text = reply_of(tokenizer, family, calls[: 1 if family in ONE_CALL else 2])
    text = text[0 if format.is_bare else text.index(format.trigger) :].rstrip()
    for tag in (
        tags.forced_calls(TOOLS, format, parallel=True),
        tags.optional_calls(TOOLS, format, None, parallel=True),
    ):
        matcher, ids = matcher_for(compiler, tag), tokenizer.encode(text, add_special_tokens=False)
        assert tokenizer.decode(ids[matcher.try_consume_tokens(ids) :]) == ""
        assert matcher.is_accepting()


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("is_forced", [True, False])
def test_whatever_the_grammar_allows_is_read_as_valid_calls(tokenizer, compiler, name, is_forced):
    format, rng, num_calls = FORMATS[name], random.Random(0), 0
    parsers = Parsers.choose("", name.partition(",")[0], None)
    tag = tags.optional_calls(TOOLS, format, None, parallel=True)
    start = matcher_for(
        compiler, tags.forced_calls(TOOLS, format, parallel=True) if is_forced else tag
    )
    # A random walk, which likes to open a call and to close what is open.
    liked = {tiny_models.EOS, *tokenizer.convert_tokens_to_ids([*'{}]",)Ċ', "<"])}
    liked |= set(tokenizer.added_tokens_decoder)
    for _ in range(12):
        matcher, ids = start.deep_copy(), tokenizer.convert_tokens_to_ids(["{"] * format.is_bare)
        assert matcher.consume_tokens(ids)
        while tiny_models.EOS not in ids and len(ids) < 2000:
            allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)).tolist()
            ids += rng.choices(allowed, [40 if token in liked else 1 for token in allowed])
            assert matcher.consume_token(ids[-1]), matcher.get_error()
        text = tokenizer.decode(ids[:-1])
        formats = TOOL_CALL_PARSERS[parsers.tool_calls]
        _, content, calls = read(ReplyParser(parsers.tags, Thinking.OVER, formats, SCHEMAS), [text])
        assert (bool(calls), content) == (True, "") or not is_forced, text
        for tool, arguments in calls:
            jsonschema.validate(json.loads(arguments), SCHEMAS[tool])
        num_calls += len(calls)
    assert num_calls
