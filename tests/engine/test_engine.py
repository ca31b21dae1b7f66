"""The engine's ways of running a model must all give the same output."""

import logging

import jax
import numpy as np
import pytest

from jax_engine import LLM, JaxEngineError, StructuredOutputsParams, console
from jax_engine.pallas_kernels.cpu import library
from jax_engine.programs.base import ProgramKey
from tests.support.helpers import (
    assert_same_outputs,
    generate,
    greedy,
    live_bytes,
    pool_bytes_for,
    prompt_logprobs_of,
    random_prompts,
    recorded_compiles,
    seeded,
    small_llm,
    tokens_of,
)
from tests.support.internals import (
    engine_config_of,
    kv_caches_of,
    runner_of,
    scheduler_of,
    weights_of,
)

PROMPTS = random_prompts(1, 15, 16, 17, 70)
PARAMS = greedy(32, logprobs=0, prompt_logprobs=0)


@pytest.fixture
def notices(caplog):
    console.notice.cache_clear()
    with caplog.at_level(logging.WARNING, "jax_engine"):
        yield lambda: [record.getMessage() for record in caplog.records]


@pytest.mark.parametrize(
    "options",
    [
        {"attention_backend": "xla", "block_size": 5},
        {"tensor_parallel_size": 2},
        {"tensor_parallel_size": 4, "attention_backend": "xla"},
        {"max_num_batched_tokens": 3},
        {"max_num_seqs": 1, "enable_prefix_caching": False, "max_logprobs": 0},
    ],
    ids=str,
)
def test_options_do_not_change_the_output(llm, tiny_model, options):
    with small_llm(tiny_model, **options) as other:
        assert_same_outputs(generate(other, PROMPTS, PARAMS), generate(llm, PROMPTS, PARAMS))


@pytest.mark.parametrize("marks", [True, False])
def test_text_that_is_made_a_block_at_a_time_is_the_streamed_text(llm, marks):
    """Random bytes split characters across blocks, and an unforced end falls inside one."""
    fields = {"skip_special_tokens": marks, "spaces_between_special_tokens": marks}
    fields |= {"logit_bias": dict.fromkeys(llm.get_tokenizer().all_special_ids, 2)}
    for seed, prompt in enumerate(PROMPTS):
        params = seeded(seed, 70, ignore_eos=seed > 1, stop_token_ids=[50 + seed], **fields)
        whole = generate(llm, prompt, params)[0].outputs[0]
        pieces = [each.outputs[0] for each in llm.stream(prompt, params)]
        assert whole.text == "".join(each.text for each in pieces)
        assert whole.token_ids == [token for each in pieces for token in each.token_ids]
        assert whole.finish_reason == pieces[-1].finish_reason


@pytest.mark.newest_only
@pytest.mark.parametrize(("devices", "tokens"), [(1, 32), (2, 3)])
def test_the_interpreted_tpu_kernel_generates_the_same_tokens(llm, tiny_model, devices, tokens):
    prompts, params = random_prompts(3, 45), greedy(tokens, logprobs=0, prompt_logprobs=0)
    options = {"attention_backend": "tpu_interpret", "tensor_parallel_size": devices}
    with small_llm(tiny_model, **options) as interpreted:
        assert interpreted.info.attention_kernel == "tpu_interpret"
        assert_same_outputs(generate(interpreted, prompts, params), generate(llm, prompts, params))


@pytest.mark.both_versions
def test_without_the_cpu_library_the_engine_says_so_once(llm, tiny_model, monkeypatch, notices):
    monkeypatch.setattr(library, "instruction_sets", tuple)
    params = seeded(top_k=20, top_p=0.9, logprobs=0)
    with small_llm(tiny_model) as portable, small_llm(tiny_model):
        assert (portable.info.attention_kernel, portable.info.matmul_kernel) == ("xla", "xla")
        assert_same_outputs(generate(portable, PROMPTS, params), generate(llm, PROMPTS, params))
    [notice] = notices()
    assert "slower XLA path: the CPU kernels were not built" in notice


@pytest.mark.parametrize(("dtype", "bits"), [("bfloat16", 8), ("float16", 11)])
def test_16_bit_types_halve_the_memory_and_stay_close(llm, tiny_model, dtype, bits):
    [exact] = generate(llm, PROMPTS[-1], PARAMS)
    with small_llm(tiny_model, dtype=dtype) as narrow:
        [result] = generate(narrow, PROMPTS[-1], PARAMS)
        assert sum(array.nbytes for array in weights_of(narrow)) == narrow.memory_plan.weight_bytes
        assert kv_caches_of(narrow)[0].nbytes == narrow.memory_plan.kv_pool_bytes
        assert narrow.memory_plan.weight_bytes < 0.55 * llm.memory_plan.weight_bytes
    # About a dozen roundings on the way to logits of size 2.
    assert 0 < abs(prompt_logprobs_of(result) - prompt_logprobs_of(exact)).mean() < 24 * 2.0**-bits


@pytest.mark.parametrize(("shared", "cached"), [(15, 0), (16, 16), (17, 16), (32, 32), (48, 32)])
def test_a_prefix_hit_changes_nothing(llm, shared, cached):
    first, tail = (prompt["prompt_token_ids"] for prompt in random_prompts(48, 48))
    second = {"prompt_token_ids": first[:shared] + tail[shared:]}
    cold = generate(llm, second, greedy(logprobs=0))
    llm.reset_prefix_cache()
    generate(llm, {"prompt_token_ids": first}, greedy(1))
    warm = generate(llm, second, greedy(logprobs=0))
    assert (cold[0].num_cached_tokens, warm[0].num_cached_tokens) == (0, cached)
    assert_same_outputs(warm, cold)


def test_prompt_logprobs_are_whole_when_the_prompt_is_cached(llm):
    cold = generate(llm, PROMPTS[-1], PARAMS)
    assert_same_outputs(generate(llm, PROMPTS[-1], PARAMS), cold)
    assert len(cold[0].prompt_logprobs) == 70


@pytest.mark.both_versions
def test_many_overlapping_prompts_in_a_small_pool(llm, tiny_model):
    stems = [prompt["prompt_token_ids"] for prompt in random_prompts(40, 40, 40)]
    prompts = [{"prompt_token_ids": [*stems[i % 3][: 5 + i // 2], 3 + i]} for i in range(64)]
    with small_llm(tiny_model, kv_cache_memory_bytes=pool_bytes_for(llm, 96)) as crowded:
        results = generate(crowded, prompts, greedy(12))
        assert scheduler_of(crowded).num_preemptions > 0
    assert any(result.num_cached_tokens for result in results)
    with small_llm(tiny_model, enable_prefix_caching=False) as plain:
        alone = [generate(plain, prompt, greedy(12))[0] for prompt in prompts]
    assert not any(result.num_cached_tokens for result in alone)
    assert tokens_of(results) == tokens_of(alone)


@pytest.mark.parametrize("devices", [1, 4])
@pytest.mark.both_versions
@pytest.mark.all_buckets
def test_nothing_compiles_after_warmup(tiny_model, monkeypatch, devices):
    monkeypatch.setenv("JAX_ENGINE_CACHE_DIR", "")
    every_option = [
        greedy(3, prompt_logprobs=5),
        seeded(n=3, top_k=7, top_p=0.5, min_p=0.1, temperature=0.3, logprobs=20),
        seeded(repetition_penalty=1.3, frequency_penalty=1, presence_penalty=1, logit_bias={3: 1}),
        seeded(allowed_token_ids=[5, 6], min_tokens=2, bad_words=["the"], stop=["x"]),
        seeded(structured_outputs=StructuredOutputsParams(regex="[a-c]+")),
    ]
    with small_llm(tiny_model, tensor_parallel_size=devices, max_num_batched_tokens=12) as llm:
        with recorded_compiles() as compiles:
            llm.warmup()
        assert len(compiles) == len(engine_config_of(llm).programs.keys)
        with recorded_compiles() as compiles:
            for length in (*range(1, 14), llm.max_model_len - 1):
                generate(llm, random_prompts(length, seed=length), greedy(2))
            for count in range(1, 6):
                generate(llm, random_prompts(*[20] * count, seed=count), every_option[:count])
        assert compiles == []


@pytest.mark.both_versions
def test_a_shape_that_was_not_planned_fails_loudly(llm):
    with pytest.raises(TypeError, match="differ"):
        runner_of(llm).run(ProgramKey("forward", 1), batch=np.zeros(3, np.int32))


@pytest.mark.parametrize("closes", [True, False])
@pytest.mark.both_versions
def test_memory_is_returned(tiny_model, closes):
    before = live_bytes()
    for _ in range(3):
        llm = small_llm(tiny_model, skip_tokenizer_init=True)
        generate(llm, PROMPTS[0], greedy(2))
        assert live_bytes() > before + llm.memory_plan.kv_pool_bytes
        if closes:
            llm.close()
            llm.close()
            with pytest.raises(JaxEngineError, match="closed"):
                generate(llm, PROMPTS[0], greedy(2))
        else:
            del llm
        assert live_bytes() == before


@pytest.mark.both_versions
def test_the_pool_is_sharded(tiny_model):
    with small_llm(tiny_model, tensor_parallel_size=4) as llm:
        [pool] = kv_caches_of(llm)
        assert [shard.data.nbytes for shard in pool.addressable_shards] == [
            llm.memory_plan.kv_pool_bytes
        ] * 4
        held = sum(array.addressable_shards[0].data.nbytes for array in weights_of(llm))
        assert held == llm.memory_plan.weight_bytes


def test_an_unset_max_model_len_is_lowered_to_what_fits(llm, tiny_model, notices):
    with small_llm(tiny_model, kv_cache_memory_bytes=pool_bytes_for(llm, 48)) as small:
        assert small.max_model_len == 48
        [result] = generate(small, random_prompts(40), greedy(None))
        assert "48 tokens" in str(small.memory_plan)
    assert (len(result.outputs[0].token_ids), result.outputs[0].finish_reason) == (8, "length")
    assert "lowered from 256 to 48" in notices()[0]


@pytest.mark.all_buckets
def test_vllms_harmless_options_are_accepted(tiny_model, notices):
    options = {"pipeline_parallel_size": 1, "tokenizer_mode": "auto", "trust_remote_code": True}
    with (
        LLM(tiny_model, swap_space=4, enforce_eager=True, **options) as llm,
        recorded_compiles() as compiles,
    ):
        llm.warmup()
    assert compiles == []
    assert notices() == ["jax-engine: swap_space has no effect here"]


@pytest.mark.both_versions
def test_the_callers_jax_settings_do_not_change_the_output(llm, tiny_model):
    params = seeded(top_p=0.9, logprobs=0, frequency_penalty=1)
    expected = generate(llm, PROMPTS[1], params)
    with (
        jax.enable_x64(True),
        jax.numpy_rank_promotion("raise"),
        jax.default_prng_impl("rbg"),
        small_llm(tiny_model) as other,
    ):
        assert_same_outputs(generate(other, PROMPTS[1], params), expected)


def test_a_requests_biases_are_sent_once_for_all_its_samples(llm, monkeypatch):
    params = seeded(0, 3, n=9, logit_bias={7: 100}, allowed_token_ids=[7, 8] * 1000)
    pieces = []
    monkeypatch.setattr(
        runner_of(llm), "relay", lambda _, key, inputs, batch: pieces.extend(inputs)
    )
    other = seeded(0, 3, allowed_token_ids=[9])
    results = generate(llm, ["a", "b", "c"], [other, params, other])
    assert tokens_of(results) == [[9] * 3, *[[7] * 3] * 9, [9] * 3]
    assert sum((each.bias_ids == 7).sum() for each in pieces if hasattr(each, "bias_ids")) == 1
