"""In float32 a seeded request gives the same output, whatever else goes on."""

import functools

import jax
import pytest

from jax_engine import SamplingParams, StructuredOutputsParams
from jax_engine.pallas_kernels.attention import tpu
from jax_engine.pallas_kernels.attention.tpu_blocks import Tuning
from jax_engine.platforms import kernels
from jax_engine.scheduler.proposers import PromptLookup
from tests.support.helpers import (
    assert_no_page_is_held,
    assert_same_outputs,
    generate,
    greedy,
    poison_device_memory,
    pool_bytes_for,
    random_prompts,
    seeded,
    small_llm,
    tokens_of,
)
from tests.support.internals import draft_counts_of, scheduler_of

PROMPTS = random_prompts(3, 70, 16, 33, 9, 21)
PARAMS = [
    seeded(0, 40, logprobs=0),
    seeded(1, 24, logprobs=0, top_p=0.8, top_k=50, prompt_logprobs=0),
    seeded(
        2, 40, logprobs=0, n=3, repetition_penalty=1.5, frequency_penalty=0.7, presence_penalty=0.4
    ),
    greedy(30, logprobs=0, min_tokens=9, bad_words=["the"], logit_bias={7: 3}, frequency_penalty=1),
    seeded(
        2**70, 30, logprobs=0, structured_outputs=StructuredOutputsParams(regex="([a-f]{2}-){20}")
    ),
    seeded(
        -7, 35, logprobs=0, temperature=1.7, min_p=0.05, allowed_token_ids=list(range(100, 300))
    ),
]


@pytest.fixture(scope="module")
def alone(_shared_llm):
    return [generate(_shared_llm, *request)[0] for request in zip(PROMPTS, PARAMS, strict=True)]


@pytest.mark.both_versions
def test_in_a_batch(llm, alone):
    assert_same_outputs(generate(llm, PROMPTS, PARAMS), alone)


def test_in_another_order_among_strangers(llm, alone):
    strangers = random_prompts(50, 2, 12, seed=1)
    results = generate(llm, strangers + PROMPTS[::-1], [SamplingParams(top_k=3)] * 3 + PARAMS[::-1])
    assert_same_outputs(results[:2:-1], alone)


def test_after_preemption(llm, tiny_model, alone):
    with small_llm(tiny_model, kv_cache_memory_bytes=pool_bytes_for(llm, 96)) as crowded:
        assert_same_outputs(generate(crowded, PROMPTS, PARAMS), alone)
        assert scheduler_of(crowded).num_preemptions >= 3


@pytest.mark.parametrize("pool_tokens", [96, 1024])
def test_with_speculation(llm, tiny_model, alone, monkeypatch, pool_tokens):
    """A random model repeats nothing, so the drafts are its outputs, with every seventh wrong."""
    known = [[*each.prompt_token_ids, *out.token_ids] for each in alone for out in each.outputs]

    def propose(self, chunk, count):
        tokens = list(chunk.seq.tokens)
        own = next(each for each in known if each[: len(tokens)] == tokens)
        places = range(chunk.end, chunk.end + count)
        return tuple(own[i] if i % 7 and i < len(own) else 5 for i in places)

    monkeypatch.setattr(PromptLookup, "propose", propose)
    config = {"method": "ngram", "num_speculative_tokens": 4, "adaptive": False}
    pool = pool_bytes_for(llm, pool_tokens)
    with small_llm(tiny_model, speculative_config=config, kv_cache_memory_bytes=pool) as drafting:
        poison_device_memory(drafting)
        assert_same_outputs(generate(drafting, PROMPTS, PARAMS), alone)
        assert_no_page_is_held(drafting)
        assert draft_counts_of(drafting)[1] > sum(map(len, tokens_of(alone))) / 2


def test_with_a_draft_model_that_is_always_right(tiny_model, alone):
    config = {"model": tiny_model, "num_speculative_tokens": 3, "adaptive": False}
    with small_llm(tiny_model, speculative_config=config) as drafting:
        poison_device_memory(drafting)
        unmasked = [0, 1, 2, 5]  # A drafter does not know the grammar or the bad words.
        results = generate(drafting, *([each[n] for n in unmasked] for each in (PROMPTS, PARAMS)))
        assert_same_outputs(results, [alone[n] for n in unmasked])
        drafted, accepted = draft_counts_of(drafting)
        assert drafted == accepted > sum(map(len, tokens_of(results))) / 2
        assert_same_outputs(generate(drafting, PROMPTS, PARAMS), alone)


@pytest.mark.skipif(jax.device_count() < 4, reason="needs 4 devices")
@pytest.mark.both_versions
def test_on_4_devices_with_another_engine_seed(tiny_model, alone):
    with small_llm(tiny_model, tensor_parallel_size=4, seed=5) as sharded:
        assert_same_outputs(generate(sharded, PROMPTS, PARAMS), alone)


@pytest.mark.parametrize("tokens", [16, 64, 512])
def test_for_every_step_size_over_poisoned_memory(tiny_model, alone, tokens):
    with small_llm(tiny_model, max_num_batched_tokens=tokens) as llm:
        poison_device_memory(llm)
        assert_same_outputs(generate(llm, PROMPTS, PARAMS), alone)


@pytest.mark.parametrize(
    ("kernel", "block_size", "blocks"),
    [
        ("auto", 32, {}),
        ("auto", 256, {}),
        ("xla", 16, {"query_block": 4, "decode_block": 1, "kv_block": 16}),
        ("xla", 8, {"query_block": 16, "decode_block": 3, "kv_block": 64}),
        ("xla", 32, {}),
        ("tpu", 16, {"tuning": Tuning(16, 16, 16)}),
        ("tpu", 16, {"tuning": Tuning(256, 64, 256)}),
        ("tpu", 32, {}),
    ],
    ids=str,
)
@pytest.mark.newest_only
@pytest.mark.usefixtures("few_buckets")
def test_for_every_block_shape_over_poisoned_memory(
    llm, tiny_model, monkeypatch, kernel, block_size, blocks
):
    owner, name = (tpu, "TpuAttention") if kernel == "tpu" else (kernels, "XlaAttention")
    monkeypatch.setattr(owner, name, functools.partial(getattr(owner, name), **blocks))
    prompts, params = PROMPTS, PARAMS
    if kernel == "tpu" and jax.default_backend() != "tpu":
        if jax.default_backend() != "cpu":
            pytest.skip("the TPU kernel runs on a TPU, or interpreted on a CPU")
        # The interpreter is slow, so it gets a short run.
        kernel, prompts, params = (
            "tpu_interpret",
            PROMPTS[:2],
            seeded(0, 4, logprobs=0, prompt_logprobs=0),
        )
    with small_llm(tiny_model, attention_backend=kernel, block_size=block_size) as other:
        poison_device_memory(other)
        assert_same_outputs(generate(other, prompts, params), generate(llm, prompts, params))


def test_a_sample_does_not_depend_on_how_many_there_are(llm):
    one, three = (tokens_of(generate(llm, PROMPTS[0], seeded(n=n))) for n in (1, 3))
    assert three[:1] == one
    assert len(set(map(tuple, three))) == 3


def test_different_seeds_differ(llm):
    seeds = [0, 1, 2, -2, 2**32, 2**64]
    results = generate(llm, [PROMPTS[0]] * len(seeds), [seeded(seed) for seed in seeds])
    assert len(set(map(tuple, tokens_of(results)))) == len(seeds)


@pytest.mark.parametrize("seed", [None, -1])
def test_unseeded_requests_differ_within_a_call_and_across_calls(llm, seed):
    calls = [generate(llm, [PROMPTS[0]] * 4, seeded(seed)) for _ in range(2)]
    assert len({tuple(tokens) for results in calls for tokens in tokens_of(results)}) == 8


def test_the_engines_seed_fixes_its_unseeded_requests(tiny_model):
    def first_call(seed):
        with small_llm(tiny_model, seed=seed, max_num_batched_tokens=1) as llm:
            return tuple(*tokens_of(generate(llm, PROMPTS[0], seeded(None))))

    first, again, *others = map(first_call, (0, 0, 1, None, None))
    assert first == again
    assert len({first, *others}) == 4
