"""Replicas in one engine give the output of one device."""

import asyncio
import json
from unittest import mock

import numpy as np
import pytest

from jax_engine import AsyncLLM, StructuredOutputsParams
from jax_engine.loaders.placement.placer import Placer
from tests.support import quantized
from tests.support.families import config_of
from tests.support.helpers import (
    SMALL_LIMITS,
    assert_no_page_is_held,
    assert_same_outputs,
    generate,
    greedy,
    pool_bytes_for,
    random_prompts,
    recorded_compiles,
    refused,
    seeded,
    small_llm,
    tokens_of,
)
from tests.support.internals import kv_caches_of, param_specs_of, scheduler_of

FEW_BUCKETS = {"max_num_seqs": 2, "max_num_batched_tokens": 8}
PROMPTS = random_prompts(1, 15, 17, 40, 9, 30, 5, 22, 16)
PARAMS = [
    greedy(30, logprobs=2, prompt_logprobs=0),
    seeded(1, 30, n=3, top_p=0.9, logit_bias={7: 3}, logprobs=0),
    seeded(2, 30, repetition_penalty=1.3, frequency_penalty=1),
    greedy(8, prompt_logprobs=1),
    seeded(3, 8, structured_outputs=StructuredOutputsParams(regex="[a-f]{20}"), ignore_eos=False),
    seeded(4, 18, allowed_token_ids=[7, 8]),  # Some drafts are right, and some are wrong.
    seeded(5, 30, bad_words=["the"], presence_penalty=1),
    seeded(6, 26, allowed_token_ids=[9, 10], logprobs=1),
    greedy(32),
]
LOOKUP = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}}


@pytest.mark.parametrize(
    ("replicas", "devices", "options"),
    [(4, 1, {}), pytest.param(2, 2, LOOKUP, marks=pytest.mark.both_versions)],
)
@pytest.mark.all_buckets
def test_each_split_gives_one_devices_output(llm, tiny_model, replicas, devices, options):
    split = {"data_parallel_size": replicas, "tensor_parallel_size": devices}
    pool = pool_bytes_for(llm, 64) // devices
    with small_llm(tiny_model, kv_cache_memory_bytes=pool, **split, **FEW_BUCKETS, **options) as dp:
        dp.warmup()
        with recorded_compiles() as compiles:
            results = generate(dp, PROMPTS, PARAMS)
            alone = generate(dp, PROMPTS[0], PARAMS[0])  # The other replicas are empty.
            stream = dp.stream(PROMPTS[1], PARAMS[1])
            next(stream)
            stream.close()
        assert compiles == []
        assert scheduler_of(dp).num_preemptions > 0
        assert_no_page_is_held(dp)
        [cache] = kv_caches_of(dp)
        assert [shard.data.nbytes for shard in cache.addressable_shards] == [pool] * 4
    expected = generate(llm, PROMPTS, PARAMS)
    assert_same_outputs(results + alone, expected + expected[:1])


def test_served_replicas_find_their_prefixes_and_survive_an_abort(llm, tiny_model):
    prompts = random_prompts(33, 34, 35)

    async def answer(prompt, name):
        return [each async for each in served.generate(prompt, greedy(4), name)][-1]

    async def run():
        endless = served.generate(PROMPTS[0], greedy(200), "endless")
        await anext(endless)
        first = await asyncio.gather(*map(answer, prompts, "abc"))
        await endless.aclose()
        return first, [await answer(prompt, "again") for prompt in prompts[::-1]]

    served = AsyncLLM(tiny_model, data_parallel_size=4, **SMALL_LIMITS | FEW_BUCKETS)
    try:
        first, again = asyncio.run(run())
        assert served.info.data_parallel_size == 4
        assert served.stats.total_pages == 4 * served.memory_plan.kv_pool_tokens // 16
    finally:
        served.close()
    assert [each.num_cached_tokens for each in first + again] == [0] * 3 + [32] * 3
    assert (
        tokens_of(first) == tokens_of(again[::-1]) == tokens_of(generate(llm, prompts, greedy(4)))
    )


@pytest.mark.parametrize(("replicas", "devices", "pass_tokens"), [(4, 1, 16), (2, 2, 2048)])
def test_so_do_quantized_experts_spread_over_the_replicas(replicas, devices, pass_tokens):
    folder, prompts = quantized.FOLDER / "awq-experts", random_prompts(11, 4, 20, vocab_size=50)
    params = seeded(2, 6, logprobs=0, prompt_logprobs=0)
    options = {"dtype": "float32", "skip_tokenizer_init": True, **FEW_BUCKETS}
    split = {"data_parallel_size": replicas, "tensor_parallel_size": devices}
    with (
        mock.patch("jax_engine.models_flax.layers.moe._PASS_TOKENS", pass_tokens),
        small_llm(folder, **options) as one,
        small_llm(folder, enable_expert_parallel=True, **split, **options) as spread,
    ):
        assert_same_outputs(generate(spread, prompts, params), generate(one, prompts, params))
        assert spread.memory_plan.weight_bytes < one.memory_plan.weight_bytes / devices


@pytest.mark.parametrize("case", ["qwen3.5 moe", "deepseek-v3", "gpt-oss"])
@pytest.mark.oracle
def test_other_caches_with_spread_experts_offload_sleep_and_new_weights(tmp_path, case):
    from tests.support import oracle
    from tests.support.families import random_network

    network = random_network(config_of(case))
    (tmp_path / "config.json").write_text(json.dumps(network.config.to_dict()))
    options = {"data_parallel_size": 3, "enable_expert_parallel": True, "cpu_offload_gb": 1}
    prompts = random_prompts(20, 9, vocab_size=100)  # The third replica only lends its experts.
    with quantized.logits_llm(tmp_path, load_format="dummy", **options, **FEW_BUCKETS) as llm:
        llm.update_weights(network)
        llm.sleep()
        llm.wake_up()
        results = generate(llm, prompts, greedy(4, logprobs=-1))
    assert max(oracle.largest_error(network, each) for each in results) < 1e-4


def test_pooling_and_each_shard_is_read_once(tiny_model):
    options = {"runner": "pooling", **FEW_BUCKETS}
    with (
        small_llm(tiny_model, **options) as one,
        mock.patch.object(Placer, "_read", autospec=True, side_effect=Placer._read) as read,
        small_llm(tiny_model, data_parallel_size=3, **options) as dp,
    ):
        assert read.call_count == len(param_specs_of(dp))
        for task in ("embed", "token_embed"):
            ours, theirs = (x.encode(PROMPTS, pooling_task=task, use_tqdm=False) for x in (dp, one))
            for result, expected in zip(ours, theirs, strict=True):
                np.testing.assert_allclose(result.outputs.data, expected.outputs.data, atol=1e-5)


def test_more_replicas_than_devices_are_refused(tiny_model):
    with refused("tensor_parallel_size is 2 and data_parallel_size is 500, but JAX sees"):
        small_llm(tiny_model, tensor_parallel_size=2, data_parallel_size=500)
