"""Small helpers for tests that drive an `LLM`."""

import contextlib
import gc

import jax
import numpy as np
import pytest

from jax_engine import LLM, InvalidInputError, SamplingParams
from tests.support.attention_cases import poisoned
from tests.support.compiling import num_devices
from tests.support.internals import runner_of, scheduler_of, weights_of
from tests.support.tiny_models import VOCAB_SIZE

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# They mean few programs to compile.
SMALL_LIMITS = {"max_num_seqs": 4, "max_num_batched_tokens": 32, "block_size": 16}


def staged(kernels):
    """The Pallas kernels' tables run on the newest JAX, and the others on the default one."""
    pallas = [pytest.mark.newest_only]
    return [pytest.param(name, marks=pallas * name.startswith(("tpu", "cuda"))) for name in kernels]


def small_llm(folder, **options):
    devices = num_devices(options)
    if jax.default_backend() != "cpu" and devices > jax.device_count():
        pytest.skip(f"needs {devices} devices")
    return LLM(folder, **{**SMALL_LIMITS, **options})


def random_prompts(*lengths, seed=0, vocab_size=VOCAB_SIZE - 10):
    rng = np.random.default_rng(seed)
    return [
        {"prompt_token_ids": rng.integers(3, vocab_size, length).tolist()} for length in lengths
    ]


def greedy(max_tokens=16, **fields):
    return SamplingParams(temperature=0, max_tokens=max_tokens, **{"ignore_eos": True, **fields})


def seeded(seed=0, max_tokens=16, **fields):
    return SamplingParams(seed=seed, max_tokens=max_tokens, **{"ignore_eos": True, **fields})


def generate(llm, prompts, params):
    return llm.generate(prompts, params, use_tqdm=False)


def first_output(llm, prompt, params):
    return generate(llm, prompt, params)[0].outputs[0]


def tokens_of(results):
    return [output.token_ids for result in results for output in result.outputs]


def prompt_logprobs_of(result):
    pairs = zip(result.prompt_token_ids[1:], result.prompt_logprobs[1:], strict=True)
    return np.array([entry[token].logprob for token, entry in pairs])


def output_logprobs_of(output):
    pairs = zip(output.token_ids, output.logprobs, strict=True)
    return np.array([entry[token].logprob for token, entry in pairs])


def assert_same_outputs(results, expected):
    """Equal tokens, and log-probabilities within 1e-4 where they were asked for."""
    assert tokens_of(results) == tokens_of(expected)
    for result, reference in zip(results, expected, strict=True):
        if reference.prompt_logprobs is not None:
            np.testing.assert_allclose(
                prompt_logprobs_of(result), prompt_logprobs_of(reference), atol=1e-4, rtol=0
            )
        for output, wanted in zip(result.outputs, reference.outputs, strict=True):
            if wanted.logprobs is not None:
                np.testing.assert_allclose(
                    output_logprobs_of(output), output_logprobs_of(wanted), atol=1e-4, rtol=0
                )


def assert_same_weights(llm, expected):
    """Bit for bit."""
    for ours, theirs in zip(weights_of(llm), weights_of(expected), strict=True):
        assert (ours.shape, ours.dtype, ours.sharding) == (
            theirs.shape,
            theirs.dtype,
            theirs.sharding,
        )
        assert np.asarray(ours).tobytes() == np.asarray(theirs).tobytes()


def live_bytes():
    gc.collect()
    return sum(array.nbytes for array in jax.live_arrays())


def assert_no_page_is_held(llm):
    assert not any(cache.num_used_pages for cache in scheduler_of(llm).caches)


def pool_bytes_for(llm, tokens):
    plan = llm.memory_plan
    return plan.kv_pool_bytes // plan.kv_pool_tokens * tokens


def poison_device_memory(llm):
    """Fills the KV cache, the activations and the sampler's tables with NaN."""
    llm.reset_prefix_cache()
    state = runner_of(llm).state
    for name in state.keys() - {"last_tokens"}:
        state[name] = jax.tree.map(
            lambda a: jax.device_put(poisoned(a.shape, a.dtype), a.sharding).copy(), state[name]
        )


@contextlib.contextmanager
def recorded_compiles():
    compiles = []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            compiles.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield compiles
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@contextlib.contextmanager
def refused(cause, kind=InvalidInputError):
    with pytest.raises(kind, match=cause) as caught:
        yield
    assert "\n" not in str(caught.value)
