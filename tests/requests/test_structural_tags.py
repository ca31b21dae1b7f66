"""Which texts a structural tag allows."""

import json

import pytest
from transformers import AutoTokenizer

from jax_engine import StructuredOutputsParams
from jax_engine.requests.grammar.compiler import GrammarCompiler
from tests.support import tiny_models
from tests.support.helpers import refused


@pytest.fixture(scope="module")
def allows(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tags")
    tiny_models.write_tokenizer(folder, tiny_models.byte_level_tokenizer())
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["[GO]", '<|"|>'], special_tokens=True)
    compiler = GrammarCompiler(tokenizer, len(tokenizer), [tiny_models.EOS])

    def allows(format, text):
        tag = json.dumps({"type": "structural_tag", "format": format})
        compiler.build(grammar := compiler.find(StructuredOutputsParams(structural_tag=tag)))
        grammar.check()
        matcher, ids = grammar.matcher.deep_copy(), tokenizer.encode(text, add_special_tokens=False)
        return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()

    return allows


def const(value):
    return {"type": "const_string", "value": value}


def tag(begin, content, end):
    return {"type": "tag", "begin": begin, "content": content, "end": end}


def sequence(*elements):
    return {"type": "sequence", "elements": elements}


def styled(style, **schema):
    return {"type": "json_schema", "style": style, "json_schema": schema}


TEXT, NUMBER = {"type": "any_text"}, {"type": "json_schema", "json_schema": {"type": "integer"}}
CALLS = {
    "type": "triggered_tags",
    "triggers": ["<f=", "[GO]"],
    "tags": [tag("<f=a>", NUMBER, "</f>"), tag("[GO]b", const("!"), "")],
}
LIST = {"type": "tags_with_separator", "tags": [tag("(", NUMBER, ")")], "separator": ", "}
TREE = {"properties": {"b": {"type": "array", "items": {"$ref": "#"}, "minItems": 1}, "a": {}}}
CASES = [
    (CALLS, ["", "a <f b", "x<f=a>1</f> y[GO]b!"], ["<f=b>1</f>", "<f=a>x</f>", "[GO]c", "<f="]),
    (CALLS | {"at_least_one": True}, ["[GO]b! x"], ["", "x[GO]b!"]),
    (CALLS | {"stop_after_first": True}, ["x", "x[GO]b!"], ["[GO]b! x", "[GO]b![GO]b!"]),
    (CALLS | {"excludes": ["no"]}, ["n o[GO]b!"], ["a no", "no[GO]b!"]),
    (LIST, ["", "(1), (2)"], ["(1)(2)", "(1), "]),
    (LIST | {"at_least_one": True, "stop_after_first": True}, ["(1)"], ["", "(1), (2)"]),
    (sequence(tag("<t>", TEXT, "</t>"), NUMBER), ["<t>a</ b</t>1"], ["<t>a</t></t>1", "<t>a"]),
    (sequence(TEXT, const("=="), NUMBER), ["a=b==1"], ["a==b==1"]),
    (sequence(TEXT, tag("[GO]", NUMBER, [".", ";"])), ["a[GO]1;", "[GO]2."], ["a[GO]1"]),
    ({"type": "or", "elements": [const("a b"), const("a")]}, ["a", "a b"], ["b"]),
    ({"type": "plus", "content": const("a/")}, ["a/a/"], [""]),
    ({"type": "regex", "pattern": r"\d+/\d"}, ["12/3"], ["12"]),
    ({"type": "grammar", "grammar": 'root ::= "a" root | "b"'}, ["aab"], ["aa"]),
    (styled("qwen_xml"), ["", "<parameter=k>\nv\n</parameter>"], ["k=v"]),
    (
        styled("gemma4", type="object", **TREE),
        ['{a:{k:[<|"|>,<|"|>,1]},b:[{b:[{}]},{a:null}]}'],
        ["{b:[]}", "{b:[{}],a:1}", '{a:"x"}', "{b:[1]}"],
    ),
]


@pytest.mark.parametrize(("format", "good", "bad"), CASES, ids=range(len(CASES)))
def test_formats(allows, format, good, bad):
    assert [text for text in good + bad if allows(format, text)] == good


@pytest.mark.parametrize(
    ("format", "cause"),
    [
        ({"type": "dispatch"}, "type must be one of"),
        (TEXT | {"max_tokens": 3}, "'max_tokens' is not supported"),
        ({"type": "tag", "begin": "a"}, "'end' is missing"),
        (const(1), "structured_outputs is invalid"),
        (sequence(TEXT, NUMBER), "any_text must be last"),
        (CALLS | {"triggers": ["x"]}, "must start with a trigger"),
        (styled("yaml"), "style must be"),
        (styled("glm_xml", properties={"a": {"format": "date"}}), "format cannot be enforced"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(allows, format, cause):
    with refused(cause):
        allows(format, "")
