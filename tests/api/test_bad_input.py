"""Wrong options, prompts and parameters get one line that names the cause, and harm nothing."""

import math

import pytest

from jax_engine import (
    LLM,
    InvalidInputError,
    OutOfMemoryError,
    SamplingParams,
    StructuredOutputsParams,
)
from tests.support.helpers import (
    first_output,
    generate,
    greedy,
    random_prompts,
    refused,
    small_llm,
    tokens_of,
)
from tests.support.tiny_models import VOCAB_SIZE


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ("", "the prompt is empty"),
        ({"prompt_token_ids": []}, "the prompt is empty"),
        ({"prompt_token_ids": [5] * 256}, "256 tokens, but max_model_len is 256"),
        ("z" * 300, "301 tokens, but max_model_len is 256"),
        ("word " * 2_000_000, "10000000 characters"),
        ({"prompt_token_ids": [5, -1]}, "token id -1, outside the vocabulary"),
        ({"prompt_token_ids": [VOCAB_SIZE]}, f"token id {VOCAB_SIZE}, outside the vocabulary"),
        ({"prompt_token_ids": [2**40]}, "outside the vocabulary"),
        ({"prompt_token_ids": [1.5]}, r"prompt_token_ids\[0\] must be an integer"),
        ({"prompt_token_ids": [[1, 2]]}, "must be an integer"),
        ({"prompt": "a", "multi_modal_data": {"video": []}}, "'video' is not supported"),
        ("a\ud800", "lone surrogate"),
        (None, "must be a string or"),
        (b"bytes", "must be a string or"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_prompt_is_named_by_index_and_the_next_call_is_served(llm, prompt, cause):
    expected = first_output(llm, "The dog", greedy(3))
    with refused(f"^prompt 1: .*{cause}"):
        generate(llm, ["The dog", prompt], greedy(3))
    assert first_output(llm, "The dog", greedy(3)) == expected


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([], "conversation is empty"),
        ("Hello", "must be a dictionary"),
        ([{"content": "x"}], "role"),
        ([{"role": "user"}], "content"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "image_url"),
    ],
)
def test_a_bad_conversation(llm, messages, cause):
    with refused(cause):
        llm.chat(messages)


def test_template_variables_that_are_no_dictionary(llm):
    with refused("chat_template_kwargs must be a dictionary"):
        llm.chat([{"role": "user", "content": "x"}], chat_template_kwargs="enable_thinking")


def test_a_template_that_objects(llm):
    with refused("template failed: roles must alternate"):
        llm.chat(
            [{"role": "user", "content": "x"}],
            chat_template="{{ raise_exception('roles must alternate') }}",
        )


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("temperature", value) for value in (-0.1, 2.1, math.nan, "1", True)],
        *[("top_p", value) for value in (-0.1, 1.01, math.nan)],
        *[("repetition_penalty", value) for value in (0, -1, math.inf)],
        *[("logit_bias", value) for value in ({1: math.nan}, {"a": 1}, [1])],
        *[("n", value) for value in (0, 1.0, 10**9)],
        ("top_k", -2),
        ("top_k", 0.5),
        ("min_p", 1.5),
        ("presence_penalty", 2.5),
        ("frequency_penalty", -2.5),
        ("max_tokens", 0),
        ("min_tokens", 17),
        ("seed", 1.5),
        ("logprobs", -2),
        ("prompt_logprobs", True),
        ("stop", [""]),
        ("stop_token_ids", 5),
        ("bad_words", "word"),
        ("allowed_token_ids", []),
        ("ignore_eos", "no"),
        ("structured_outputs", {"regex": "a"}),
    ],
    ids=str,
)
def test_a_bad_sampling_field(name, value):
    with refused(name):
        SamplingParams(**{name: value})


def test_vllms_empty_arguments_are_accepted(llm):
    params = SamplingParams(max_tokens=2, logits_processors=None, extra_args={})
    assert llm.generate("a", params, lora_request=None, priority=[1], use_tqdm=False)[0].finished
    with refused("logits_processors is not supported"):
        SamplingParams(logits_processors=[print])
    with refused("lora_request must be a LoRARequest"):
        llm.generate("a", lora_request="adapter")


def test_fields_that_contradict_each_other():
    with refused("stop needs detokenize"):
        SamplingParams(stop="x", detokenize=False)
    with refused("exactly one"):
        StructuredOutputsParams(regex="a", choice=["a"])
    with refused("apply to JSON"):
        StructuredOutputsParams(regex="a", disable_any_whitespace=True)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"logit_bias": {-1: 1}}, "logit_bias has token id -1"),
        ({"logit_bias": {VOCAB_SIZE: 1}}, f"logit_bias has token id {VOCAB_SIZE}"),
        ({"allowed_token_ids": [VOCAB_SIZE]}, "allowed_token_ids has token id"),
        ({"stop_token_ids": [-5]}, "stop_token_ids has token id"),
        ({"logprobs": 21}, "logprobs is 21, but max_logprobs is 20"),
        ({"prompt_logprobs": -1}, "prompt_logprobs is -1, but max_logprobs is 20"),
        ({"min_tokens": 300, "max_tokens": 300}, "min_tokens is 300"),
    ],
    ids=str,
)
def test_parameters_that_do_not_suit_the_model(llm, fields, cause):
    with refused(f"^prompt 1: {cause}"):
        generate(llm, ["a", "b"], [greedy(), SamplingParams(**fields)])


def test_shared_parameters_meet_the_room_of_each_prompt(llm):
    prompts = random_prompts(llm.max_model_len - 2, 3)
    assert [len(each) for each in tokens_of(generate(llm, prompts, greedy(5)))] == [2, 5]
    with refused("prompt 1: min_tokens is 3, .* room for 2"):
        generate(llm, prompts[::-1], greedy(5, min_tokens=3))


def test_parameters_are_checked_again_when_used(llm):
    params = SamplingParams()
    params.temperature = math.nan
    with refused("temperature"):
        generate(llm, "a", params)
    with refused("2 prompts but 1 sampling_params"):
        generate(llm, ["a", "b"], [greedy()])


def test_what_needs_a_tokenizer_is_refused_without_one(tiny_model):
    with small_llm(tiny_model, skip_tokenizer_init=True) as llm:
        with refused("a text prompt needs a tokenizer"):
            generate(llm, "a", greedy())
        with refused("stop needs a tokenizer"):
            generate(llm, {"prompt_token_ids": [3]}, greedy(stop="x"))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_model_length": 5}, "no option max_model_length; did you mean max_model_len"),
        ({"quantization": "awq"}, "quantization='awq' needs a checkpoint"),
        ({"cpu_offload_gb": -1}, "cpu_offload_gb must be a number"),
        ({"kv_cache_dtype": "fp8_e5m2"}, "kv_cache_dtype must be one of"),
        ({"pipeline_parallel_size": 2}, "pipeline_parallel_size=2 is not supported"),
        ({"dtype": "int8"}, "dtype must be one of"),
        ({"block_size": 0}, "block_size must be at least 1"),
        ({"gpu_memory_utilization": 1.5}, "gpu_memory_utilization must be"),
        ({"tensor_parallel_size": 5}, "tensor_parallel_size is 5, but JAX sees 4"),
        ({"max_model_len": 257}, "max_position_embeddings is 256"),
        ({"attention_backend": "tpu"}, "attention_backend='tpu' cannot be used"),
        ({"attention_backend": "cpu", "block_size": 8}, "block_size 8 is no multiple of 16"),
        ({"override_generation_config": {"num_beams": 2}}, "does not support 'num_beams'"),
        ({"override_generation_config": {"top_p": 3}}, "generation config, top_p must be"),
    ],
    ids=str,
)
def test_a_bad_option(tiny_model, options, cause):
    with refused(cause):
        LLM(tiny_model, **options)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"kv_cache_memory_bytes": 100}, "KV pool of 36.00 KiB.*kv_cache_memory_bytes=589824"),
        ({"kv_cache_memory_bytes": 80_000, "max_model_len": 100}, "max_model_len=32"),
        ({"gpu_memory_utilization": 1e-9}, r"the weights \(.*iB\).*gpu_memory_utilization"),
    ],
    ids=str,
)
def test_too_little_memory_is_explained(tiny_model, options, cause):
    with refused(cause, OutOfMemoryError):
        LLM(tiny_model, **options)


def test_errors_are_also_the_standard_ones():
    assert issubclass(InvalidInputError, ValueError)
    assert issubclass(OutOfMemoryError, MemoryError)
