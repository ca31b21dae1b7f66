"""No field is accepted and ignored, zero is a value, and a request ends when it should."""

import dataclasses
import json
import shutil

import pytest
from tokenizers import Tokenizer, models

from jax_engine import SamplingParams, StructuredOutputsParams
from tests.support.helpers import (
    first_output,
    generate,
    greedy,
    random_prompts,
    refused,
    seeded,
    small_llm,
)
from tests.support.tiny_models import BOS, EOS, SPECIAL_TOKENS, TOOL, write_tokenizer

[PROMPT] = random_prompts(12)
A, B = 67, 68  # "a" and "b"
TWO_TOKENS = {"allowed_token_ids": [A, B]}
TWO_TOKENS_OR_END = {"logit_bias": {A: 50, B: 50}, "thinking_end": "c"}
# For each field: a value, and the other fields under which it must make a difference.
EFFECTS = {
    "n": (2, {}),
    "temperature": (0, {}),
    "top_p": (0.2, {}),
    "top_k": (2, {}),
    "min_p": (0.5, {}),
    "presence_penalty": (-2, {"max_tokens": 60}),
    "frequency_penalty": (-2, {"max_tokens": 60}),
    "repetition_penalty": (0.3, {}),
    "seed": (1, {}),
    "max_tokens": (3, {}),
    "min_tokens": (2, {"logit_bias": {EOS: 100}}),
    "stop": ("a", TWO_TOKENS),
    "stop_token_ids": ([0], {"logit_bias": {0: 100}}),
    "ignore_eos": (True, {"logit_bias": {EOS: 100}}),
    "include_stop_str_in_output": (True, {**TWO_TOKENS, "stop": "a"}),
    "logprobs": (0, {}),
    "prompt_logprobs": (0, {}),
    "logit_bias": ({0: 100}, {}),
    "allowed_token_ids": ([0], {}),
    "bad_words": (["a"], TWO_TOKENS),
    "structured_outputs": (StructuredOutputsParams(choice=["yes"]), {}),
    "detokenize": (False, {}),
    "skip_special_tokens": (False, {"allowed_token_ids": [TOOL]}),
    "thinking_token_budget": (2, {**TWO_TOKENS_OR_END, "thinking_start": "a"}),
    "thinking_start": ("a", {**TWO_TOKENS_OR_END, "thinking_token_budget": 2}),
    "thinking_end": (
        "c",
        {"thinking_start": "a", "thinking_token_budget": 0, "logit_bias": {A: 50}},
    ),
}


def test_the_table_has_every_field():
    fields = {field.name for field in dataclasses.fields(SamplingParams)}
    assert fields == {*EFFECTS, "spaces_between_special_tokens"}


@pytest.mark.parametrize("name", EFFECTS)
def test_a_field_changes_the_result(llm, name):
    value, context = EFFECTS[name]
    base = SamplingParams(seed=0, **context)
    results = generate(llm, [PROMPT] * 3, [base, base, dataclasses.replace(base, **{name: value})])
    first, again, changed = ((result.outputs, result.prompt_logprobs) for result in results)
    assert first == again != changed


def test_a_thinking_budget_forces_a_tag_of_several_tokens_each_time_it_is_opened(llm):
    fields = {"thinking_start": "aa", "thinking_end": "</b>", "logit_bias": {A: 100}}
    output = first_output(llm, "b", greedy(18, thinking_token_budget=3, **fields))
    assert output.text == "aa" + "aaa</b>" + "aa</b>" + "aa<"


def test_spaces_between_special_tokens(tiny_model, tmp_path):
    # It matters only for a tokenizer that joins tokens with spaces.
    tokenizer = Tokenizer(
        models.WordLevel({word: i for i, word in enumerate([*SPECIAL_TOKENS, "a"])}, "a")
    )
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    fields = {"allowed_token_ids": [TOOL], "skip_special_tokens": False}
    with small_llm(tiny_model, tokenizer=write_tokenizer(tmp_path, tokenizer)) as llm:
        texts = [
            first_output(llm, "a", greedy(2, spaces_between_special_tokens=spaces, **fields)).text
            for spaces in (True, False)
        ]
    assert texts == [" <tool> <tool>", " <tool><tool>"]


def test_values_are_normalized_as_in_vllm():
    assert SamplingParams(temperature=1e-6).temperature == 0.01
    assert SamplingParams(logit_bias={"1": 500, 2: -500}).logit_bias == {1: 100, 2: -100}
    cold = SamplingParams(temperature=0, top_p=0.5, top_k=3, min_p=0.2)
    assert (cold.top_p, cold.top_k, cold.min_p) == (1, 0, 0)


def test_min_tokens_outranks_a_bias_towards_the_end(llm):
    output = first_output(llm, PROMPT, SamplingParams(logit_bias={EOS: 100}, min_tokens=5))
    assert [token == EOS for token in output.token_ids] == [False] * 5 + [True]
    assert (output.finish_reason, output.stop_reason) == ("stop", None)


def test_min_tokens_puts_off_stop_strings(llm):
    output = first_output(llm, PROMPT, greedy(allowed_token_ids=[A], stop="a", min_tokens=3))
    assert (output.text, len(output.token_ids), output.stop_reason) == ("aaa", 4, "a")


@pytest.mark.parametrize(("include", "text"), [(False, ""), (True, "a")])
def test_a_stop_token_is_in_the_ids_and_not_in_the_text(llm, include, text):
    params = seeded(allowed_token_ids=[A], stop_token_ids=[A], include_stop_str_in_output=include)
    output = first_output(llm, PROMPT, params)
    assert (output.token_ids, output.text, output.finish_reason, output.stop_reason) == (
        [A],
        text,
        "stop",
        A,
    )


def test_samples_end_one_by_one(llm):
    [result] = generate(
        llm, PROMPT, SamplingParams(n=6, seed=0, stop_token_ids=[A], max_tokens=99, **TWO_TOKENS)
    )
    assert [output.index for output in result.outputs] == list(range(6))
    assert all(output.token_ids == [B] * len(output.text) + [A] for output in result.outputs)
    assert len({output.text for output in result.outputs}) > 1


@pytest.fixture
def configured(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    config = {
        "do_sample": False,
        "temperature": 0.5,
        "top_k": 4,
        "max_new_tokens": 3,
        "eos_token_id": [EOS, BOS],
    }
    (folder / "generation_config.json").write_text(json.dumps(config))
    return folder


def test_the_models_generation_config_applies_only_when_no_parameters_are_passed(llm, configured):
    with small_llm(configured, logprobs_mode="processed_logits") as own:
        assert own.get_default_sampling_params() == SamplingParams(
            temperature=0.5, top_k=4, max_tokens=3
        )
        assert len(first_output(own, PROMPT, None).token_ids) == 3
        assert first_output(own, PROMPT, seeded(3, 8)) == first_output(llm, PROMPT, seeded(3, 8))
        for token in (EOS, BOS):
            assert first_output(own, PROMPT, SamplingParams(logit_bias={token: 100})).token_ids == [
                token
            ]


def test_the_generation_config_can_be_dropped_replaced_or_overridden(tiny_model, configured):
    with small_llm(configured, generation_config="vllm") as neutral:
        assert neutral.get_default_sampling_params() == SamplingParams()
        assert first_output(neutral, PROMPT, SamplingParams(logit_bias={BOS: 100})).token_ids == [
            BOS
        ]
    with small_llm(
        tiny_model, generation_config=configured, override_generation_config={"top_k": 9}
    ) as capped:
        assert capped.get_default_sampling_params() == SamplingParams(
            temperature=0.5, top_k=9, max_tokens=3
        )
        assert len(first_output(capped, PROMPT, greedy(50)).token_ids) == 3


def test_a_fault_in_the_models_generation_config_stops_only_those_who_use_it(configured):
    (configured / "generation_config.json").write_text('{"temperature": 7}')
    with small_llm(configured) as llm:
        assert len(first_output(llm, PROMPT, greedy(1)).token_ids) == 1
        with refused("in the generation config, temperature must be"):
            generate(llm, PROMPT, None)
