"""A random model knows nothing of any format, so whatever conforms is the grammar's work."""

import json
import re

import jsonschema
import numpy as np
import pytest

from jax_engine import SamplingParams, StructuredOutputsParams
from tests.support.helpers import first_output, generate, refused, seeded, small_llm
from tests.support.tiny_models import EOS, sentencepiece_tokenizer, write_tokenizer

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "tags": {"type": "array", "items": {"enum": ["é", "🙂", None]}, "maxItems": 2},
    },
    "required": ["name", "age", "tags"],
    "additionalProperties": False,
}
CHOICES = ["yes", "yes, indeed", 'say "no"\n', "a|b.*", "ไม่ 🙂"]


def fits_schema(text):
    return jsonschema.Draft202012Validator(SCHEMA).is_valid(json.loads(text))


def matches(pattern):
    return re.compile(pattern).fullmatch


CASES = {
    "json": ({"json": SCHEMA}, fits_schema),
    "json as text": ({"json": json.dumps(SCHEMA)}, fits_schema),
    "compact json": (
        {"json": SCHEMA, "disable_any_whitespace": True},
        matches(r'(?s)\{"name":".*","age":\d+,"tags":\S+'),
    ),
    "own whitespace": (
        {"json": {"const": [1]}, "whitespace_pattern": r"\t"},
        matches(r"\t?\[\t?1\t?\]\t?"),
    ),
    "regex": ({"regex": r"[A-C]{2}-[0-9]{3}(é|🙂)?"}, matches(r"[A-C]{2}-[0-9]{3}(é|🙂)?")),
    "choice": ({"choice": CHOICES}, CHOICES.__contains__),
    "gbnf": (
        {"grammar": 'root ::= num ("+" num)?\nnum ::= [1-9] [0-9]?'},
        matches(r"[1-9]\d?(\+[1-9]\d?)?"),
    ),
    "after a thought": (
        {"json": {"const": 5}, "thinking_start": "(", "thinking_end": "e"},
        matches(r"(\([^e]*e\n{0,2})?5"),
    ),
    "lark": ({"grammar": 'start: "(" WORD ")"\nWORD: /[xy]{1,3}/'}, matches(r"\([xy]{1,3}\)")),
}


def structured(fields, **more):
    settings = {"seed": 0, "max_tokens": 240, **more}
    return SamplingParams(structured_outputs=StructuredOutputsParams(**fields), **settings)


@pytest.fixture(scope="module", params=["byte level", "sentencepiece"])
def any_llm(request, _shared_llm, tiny_model, tmp_path_factory):
    if request.param == "byte level":
        yield _shared_llm
        return
    folder = write_tokenizer(tmp_path_factory.mktemp("tokenizer"), sentencepiece_tokenizer())
    with small_llm(tiny_model, tokenizer=folder) as llm:
        yield llm


@pytest.mark.parametrize("case", CASES)
def test_every_sample_conforms_and_ends_by_itself(any_llm, case):
    fields, conforms = CASES[case]
    # A thought is free text, which a random model must be led to end.
    end = fields.get("thinking_end")
    bias = end and {any_llm.get_tokenizer().convert_tokens_to_ids(end): 8}
    params = [
        structured(fields, logit_bias=bias, **more)
        for more in ({"n": 8}, {"temperature": 0}, {"top_k": 3, "top_p": 0.7})
    ]
    for result in generate(any_llm, ["the dog"] * 3, params):
        for output in result.outputs:
            assert (output.finish_reason, output.token_ids[-1]) == ("stop", EOS), output.text
            assert conforms(output.text), output.text


def test_json_object(llm):
    closers = llm.get_tokenizer().convert_tokens_to_ids(['"', "}", "]"])
    [result] = generate(
        llm, "a", structured({"json_object": True}, n=6, logit_bias=dict.fromkeys(closers, 6))
    )
    assert all(isinstance(json.loads(output.text), dict) for output in result.outputs)


def test_grammars_and_free_text_share_a_batch(llm):
    params = [structured(CASES["json"][0]), seeded(), structured(CASES["regex"][0])]
    together = [result.outputs[0] for result in generate(llm, ["a"] * 3, params)]
    assert together == [first_output(llm, "a", each) for each in params]


def test_raw_logprobs_are_taken_after_the_grammars_mask(llm):
    [entry] = first_output(
        llm, "a", structured({"regex": "[xz]"}, max_tokens=1, logprobs=3)
    ).logprobs
    finite = {each.decoded_token: each.logprob for each in entry.values() if each.logprob > -np.inf}
    assert finite.keys() == {"x", "z"}
    assert np.exp([*finite.values()]).sum() == pytest.approx(1)


def test_with_ignore_eos_a_finished_grammar_gives_only_end_of_text(llm):
    output = first_output(llm, "a", structured({"choice": ["x"]}, max_tokens=4, ignore_eos=True))
    assert (output.text, output.token_ids[1:], output.finish_reason) == ("x", [EOS] * 3, "length")


@pytest.mark.parametrize(
    "fields",
    [
        {"json": "{not json"},
        {"json": {"type": "unicorn"}},
        {"json": {"type": "array", "uniqueItems": True}},
        {"json": {"type": "integer", "minimum": 5, "maximum": 1}},
        {"json": {"const": {1, 2}}},
        {"json": {"$ref": "#/nowhere"}},
        {"regex": "(unclosed"},
        {"grammar": "root ::= missing"},
        {"grammar": "start: ((("},
    ],
    ids=str,
)
def test_an_invalid_grammar_fails_its_own_request(llm, fields):
    expected = first_output(llm, "a", seeded())
    running = llm.stream("a", seeded())
    pieces = [next(running)]
    with refused("^prompt 0: structured_outputs is invalid: ."):
        generate(llm, "a", structured(fields))
    assert "".join(item.outputs[0].text for item in [*pieces, *running]) == expected.text
