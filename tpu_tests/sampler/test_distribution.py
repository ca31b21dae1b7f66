"""Seeded chi-square tests of what the sampler draws, with proof that they can fail."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from scipy import stats
from scipy.special import softmax

from jax_engine import SamplingParams
from jax_engine.requests.generation.factory import noise_key
from jax_engine.sampling.metadata import SamplingMetadata, row_views
from tests.support.helpers import first_output, generate, random_prompts, seeded, tokens_of
from tests.support.internals import engine_config_of, factory_of
from tests.support.tiny_models import VOCAB_SIZE
from tpu_tests.sampler import plain_sampler

DRAWS = 40_000
VOCAB = 700  # Two whole groups of the draw, and part of a third.
LOGITS = 2 * np.random.default_rng(0).standard_normal(VOCAB).astype(np.float32)
# A sound sampler falls below the first once in a thousand seeds.
# A planted fault must fall below the second.
PLAUSIBLE, DAMNING = 1e-3, 1e-9
SETTINGS = {
    "default": {},
    "cold": {"temperature": 0.5},
    "hot": {"temperature": 2},
    "top_k": {"top_k": 40},
    "top_p": {"top_p": 0.8},
    "min_p": {"min_p": 0.02},
    "together": {"temperature": 1.4, "min_p": 0.005, "top_k": 100, "top_p": 0.9},
}


@functools.cache
def keys(vary):
    seeds = ((i * (vary == "seed"), i * (vary == "index")) for i in range(DRAWS))
    return np.transpose([noise_key(*each) for each in seeds])


@pytest.fixture(scope="module")
def draw(_shared_llm):
    """Draws from LOGITS with the engine's own sampler, varying one part of the noise's key."""
    sampler = engine_config_of(_shared_llm).programs.sample.sampler
    # With this many draws, running costs more than compiling.
    sample = jax.jit(sampler.sample, compiler_options={"xla_backend_optimization_level": 3})

    def draw(params, vary="seed"):
        rows = row_views(np.zeros((len(SamplingMetadata._fields), DRAWS), np.int32))
        for name in ("temperature", "top_k", "top_p", "min_p"):
            getattr(rows, name)[:] = getattr(params, name)
        rows.key_high[:], rows.key_low[:] = keys(vary)
        rows.positions[:] = np.arange(DRAWS) * (vary == "position")
        masks = np.zeros((2, DRAWS, -(-VOCAB // 32)), np.uint32)
        tables = np.zeros((1, VOCAB), np.int32), np.zeros((1, VOCAB), np.float32)
        return np.asarray(sample(np.tile(LOGITS, (DRAWS, 1)), rows, masks, *tables)[0])

    return draw


def p_value(tokens, logits):
    observed = np.bincount(tokens, minlength=len(logits))
    expected = softmax(logits) * len(tokens)
    if observed[expected == 0].any():
        return 0.0
    # The likeliest tokens each get a bin, and rarer ones share bins of about 25 expected draws.
    order = np.argsort(-expected)[: np.count_nonzero(expected)]
    _, bins = np.unique(np.cumsum(expected[order][::-1])[::-1] // 25, return_inverse=True)
    bins = np.maximum(bins, 1) - 1  # The first bin may be nearly empty.
    return stats.chisquare(
        np.bincount(bins, observed[order]), np.bincount(bins, expected[order])
    ).pvalue


def target(params):
    return plain_sampler.process(LOGITS, params, [], [])


@pytest.mark.parametrize("name", SETTINGS)
def test_draws_follow_the_distribution(draw, name):
    params = SamplingParams(**SETTINGS[name])
    assert p_value(draw(params), target(params)) > PLAUSIBLE


@pytest.mark.parametrize("vary", ["index", "position"])
def test_samples_and_positions_are_independent_draws(draw, vary):
    tokens = draw(SamplingParams(), vary)
    assert p_value(tokens, target(SamplingParams())) > PLAUSIBLE
    is_common = LOGITS[tokens] > np.median(LOGITS[tokens])
    assert (
        stats.chi2_contingency(
            stats.contingency.crosstab(is_common[::2], is_common[1::2]).count
        ).pvalue
        > PLAUSIBLE
    )


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("top_k", {"top_k": 39}),
        ("top_k", {"top_k": 41}),
        ("default", {"temperature": 1.05}),
        ("default", {"temperature": 0.95}),
        ("top_p", {"top_p": 0.79}),
    ],
    ids=str,
)
def test_a_planted_fault_is_caught(draw, name, fault):
    params = SamplingParams(**SETTINGS[name])
    assert p_value(draw(dataclasses.replace(params, **fault)), target(params)) < DAMNING


@pytest.mark.parametrize("how", ["n", "unseeded"])
def test_the_engines_default_draws_match_the_softmax(llm_in_mode, how):
    llm, [prompt] = llm_in_mode("raw_logits"), random_prompts(2)
    [entry] = first_output(llm, prompt, seeded(max_tokens=1, logprobs=-1)).logprobs
    logits = np.array([entry[token].logprob for token in range(VOCAB_SIZE)])
    if how == "n":
        results = generate(llm, prompt, SamplingParams(n=2000, seed=0, max_tokens=1))
    else:
        factory_of(llm)._seeds.seed(0)  # Whatever ran before.
        results = generate(llm, [prompt] * 2000, SamplingParams(max_tokens=1))
    assert p_value(np.ravel(tokens_of(results)), logits) > PLAUSIBLE
