"""The prefix cache's tier in host memory."""

import json

import jax
import pytest

import jax_engine
from tests.support.compiling import compiler_for, lower_for_rows
from tests.support.configs import LLAMA_8B
from tests.support.families import config_of
from tests.support.helpers import (
    assert_no_page_is_held,
    generate,
    greedy,
    random_prompts,
    recorded_compiles,
    refused,
    small_llm,
)
from tests.support.internals import engine_config_of, runner_of
from tests.support.scheduler_rig import FULL, SLIDING, Rig, assert_right, result_of

GIB = 2**30


def crowded_rig(**changes):
    """Its device has lost the first of these prompts."""
    rig = Rig(spare_pages=1, page_size=2, tokens=4, host_times=8, **changes)
    for token in range(1, 6):
        rig.add([token] * 21, max_tokens=1)
        rig.drain()
    return rig


@pytest.mark.parametrize("groups", [FULL, SLIDING[2]], ids=["full", "sliding"])
@pytest.mark.parametrize(("has_states", "cached"), [(False, 20), (True, 12)])
def test_every_kind_of_group_comes_back(groups, has_states, cached):
    rig = crowded_rig(groups=groups, has_states=has_states)
    again = rig.add([1] * 21, max_tokens=3)
    rig.drain()
    assert result_of(again).num_cached_tokens == cached
    rig.engine.reset_prefix_cache()
    forgotten = rig.add([2] * 21, max_tokens=3)
    rig.drain()
    assert result_of(forgotten).num_cached_tokens == 0


def test_others_go_on_during_a_copy_and_an_abort_then_leaks_nothing():
    rig = crowded_rig()
    loading, other = rig.add([1] * 21, max_tokens=3), rig.add([2], max_tokens=2)
    for _ in range(3):
        rig.step()
    assert loading.completions[0].seq.slot is None
    assert_right(other)
    rig.abort(loading)
    assert rig.scheduler.cache.num_used_pages == 0
    again = rig.add([1] * 21, max_tokens=3)
    rig.drain()
    assert_right(again)


@pytest.mark.parametrize(
    ("case", "options"),
    [
        pytest.param("qwen3.5", {"dtype": "bfloat16"}, marks=pytest.mark.both_versions),
        ("gemma 3", {"kv_cache_dtype": "int8", "data_parallel_size": 2, "tensor_parallel_size": 2}),
        ("deepseek-v3", {"kv_cache_dtype": "fp8"}),
    ],
    ids=str,
)
@pytest.mark.all_buckets
def test_a_hit_on_the_host_is_bit_identical_to_one_on_the_device(tmp_path, case, options):
    (tmp_path / "config.json").write_text(json.dumps(config_of(case)))
    options = {"load_format": "dummy", "skip_tokenizer_init": True, **options}
    options |= {"max_num_seqs": 1, "max_num_batched_tokens": 16, "block_size": 2}
    prompts, params = random_prompts(*[40] * 8, vocab_size=100), greedy(3, logprobs=5)
    with small_llm(tmp_path, max_model_len=48, kv_offloading_size=0.01, **options) as llm:
        llm.warmup()
        with recorded_compiles() as compiles:
            generate(llm, prompts[0], params)
            [on_device] = generate(llm, prompts[0], params)
            generate(llm, prompts[1:], params)
            swaps = []
            runner_of(llm).relay = lambda method, *arguments: (
                method == "swap" and swaps.extend(*arguments)
            )
            [from_host] = generate(llm, prompts[0], params)
        assert compiles == []
        assert not all(to_host for _, to_host, *_ in swaps)
        assert from_host.num_cached_tokens == on_device.num_cached_tokens >= 30
        assert from_host.outputs[0].logprobs == on_device.outputs[0].logprobs
        assert_no_page_is_held(llm)
        assert {x.sharding.memory_kind for x in runner_of(llm)._host_pages._shards.values()} == {
            "pinned_host"
        }
        llm.sleep()
        llm.wake_up()
        assert generate(llm, prompts[0], params)[0].num_cached_tokens == 0
        devices = engine_config_of(llm).topology.model
        assert llm.memory_plan.kv_offloaded_bytes == pytest.approx(0.01 * GIB / devices, rel=0.01)


@pytest.mark.both_versions
@pytest.mark.usefixtures("default_compiler")
def test_a_copy_leaves_the_rest_of_the_cache_in_place():
    sizes = {"max_model_len": 4096, "kv_offloading_size": 4, "kv_cache_memory_bytes": GIB}
    compiler = compiler_for(LLAMA_8B, jax.devices(), **sizes)
    for name in ("swap_in_0", "swap_out_0"):
        memory = lower_for_rows(compiler, name, 8).compile().memory_analysis()
        assert memory.temp_size_in_bytes < GIB / 8 < memory.alias_size_in_bytes


def test_the_plan_counts_it_and_what_cannot_work_is_refused(tmp_path, tiny_model):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    without, report = (
        jax_engine.plan(tmp_path, "v6e-4", kv_offloading_size=n) for n in (None, 400)
    )
    assert report.memory.kv_offloaded_bytes == pytest.approx(100 * GIB, rel=1e-3)
    assert "offloaded KV" in str(report)
    assert report.memory.temporary_bytes > without.memory.temporary_bytes
    with refused("kv_offloading_size needs prefix caching"):
        small_llm(tiny_model, kv_offloading_size=1, enable_prefix_caching=False)
    assert (
        "more than a replica's KV pool"
        in jax_engine.plan(tmp_path, "v6e-4", kv_offloading_size=1).problem
    )
