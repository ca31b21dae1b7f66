"""Sliding layers free their pages, and no output changes. See also the scheduler's tests."""

import json

import pytest

import jax_engine
from tests.support import families
from tests.support.configs import GEMMA_27B
from tests.support.helpers import (
    assert_no_page_is_held,
    assert_same_outputs,
    generate,
    greedy,
    poison_device_memory,
    random_prompts,
    small_llm,
)
from tests.support.internals import engine_config_of, kv_caches_of, scheduler_of

[STEM] = random_prompts(90, vocab_size=100)
PROMPTS = [{"prompt_token_ids": [*STEM["prompt_token_ids"][:size], 7]} for size in (90, 40, 70, 3)]
PARAMS = greedy(None, logprobs=0)  # Each grows to the full length.
# In the first, all layers share a pool. The second has two sizes of head, and layers that read
# other layers' keys. The third has no layer that keeps everything.
GEMMA_3, GEMMA_4, MISTRAL = "gemma 3", "gemma 4, shared keys", "mistral"
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "adaptive": False}


def engine(folder, **options):
    sizes = {"max_num_batched_tokens": 8, "skip_tokenizer_init": True}
    return small_llm(folder, **sizes | options)


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("case", "options"),
    [
        (GEMMA_3, {"speculative_config": NGRAM}),
        (GEMMA_3, {"tensor_parallel_size": 2, "cpu_offload_gb": 1e-9, "kv_cache_dtype": "int8"}),
        (GEMMA_4, {"attention_backend": "xla", "block_size": 5, "quantization": "int8"}),
        (MISTRAL, {"kv_cache_dtype": "fp8"}),
    ],
    ids=str,
)
def test_outputs_are_those_of_a_cache_that_keeps_everything(tmp_path, case, options):
    families.random_network(families.config_of(case)).save_pretrained(tmp_path)
    with engine(tmp_path, disable_hybrid_kv_cache_manager=True, **options) as whole:
        expected = generate(whole, PROMPTS, PARAMS)
        one_request = engine_config_of(whole).cache.bytes_for(whole.max_model_len)
    with engine(tmp_path, kv_cache_memory_bytes=int(0.9 * one_request), **options) as llm:
        assert llm.max_model_len == whole.max_model_len
        assert sum(a.addressable_shards[0].data.nbytes for a in kv_caches_of(llm)) == (
            llm.memory_plan.kv_pool_bytes
        )
        poison_device_memory(llm)
        assert_same_outputs(generate(llm, PROMPTS, PARAMS), expected)
        # Only layers that keep everything need ever more pages.
        assert scheduler_of(llm).num_preemptions > 0 or case == MISTRAL

        generate(llm, PROMPTS[0], greedy(1))
        [again] = generate(llm, PROMPTS[0], PARAMS)
        assert again.num_cached_tokens >= 80
        assert_same_outputs([again], expected[:1])
        assert_no_page_is_held(llm)


def test_the_plan_of_gemma_3_27b_counts_the_windows(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(GEMMA_27B))
    whole, hybrid = (
        jax_engine.plan(
            tmp_path, "v6e-8", max_model_len=32_768, disable_hybrid_kv_cache_manager=off
        )
        for off in (True, False)
    )
    print(f"\n{whole.memory}\n{hybrid.memory}")
    # Ten layers keep 32,768 tokens, and 52 keep 1,024.
    ideal = 62 * 32_768 / (10 * 32_768 + 52 * 1024)
    assert 0.9 * ideal < hybrid.memory.kv_pool_tokens / whole.memory.kv_pool_tokens < ideal
