"""Prompt lookup, and the options of speculation."""

from array import array

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jax_engine import EngineOptions
from jax_engine.scheduler.proposers import PromptLookup
from tests.support.helpers import refused, small_llm

NGRAM = {"method": "ngram", "num_speculative_tokens": 4}


def plain_continuation(tokens, shortest, longest):
    for length in range(longest, shortest - 1, -1):
        for end in range(length, len(tokens)):
            if tokens[end - length : end] == tokens[-length:]:
                return end
    return None


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
# The bytes of these tokens also match across their edges.
@given(
    st.lists(st.sampled_from([0, 1, 256, 65_536]), max_size=30),
    st.integers(1, 3),
    st.integers(0, 3),
)
def test_the_lookup_finds_the_first_of_the_longest_matches(tokens, shortest, more):
    lookup = PromptLookup(shortest, shortest + more)
    for count in range(len(tokens) + 1):
        expected = plain_continuation(tokens[:count], shortest, shortest + more)
        assert lookup.continuation(array("i", tokens[:count])) == expected


@pytest.mark.parametrize(
    ("given", "lengths"),
    [
        ({}, (3, 5)),
        ({"prompt_lookup_max": 2}, (2, 2)),
        ({"prompt_lookup_min": 7, "model": "ngram"}, (7, 7)),
    ],
)
def test_the_lengths_default_to_fit_each_other(given, lengths):
    config = EngineOptions(speculative_config=NGRAM | given).speculative_config
    assert (config["prompt_lookup_min"], config["prompt_lookup_max"]) == lengths


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("ngram", "must be a dictionary"),
        ({}, "method must be one of 'ngram'"),
        (NGRAM | {"method": "eagle"}, "method must be one of 'ngram', .*, not 'eagle'"),
        (NGRAM | {"model": "a/draft"}, "method 'ngram' takes no model"),
        (NGRAM | {"method": "eagle3"}, "model must be"),
        (NGRAM | {"adaptive": "yes"}, "adaptive must be"),
        ({"method": "ngram"}, "num_speculative_tokens must be an integer"),
        (NGRAM | {"num_speculative_tokens": 65}, "at most 64"),
        (
            NGRAM | {"prompt_lookup_min": 4, "prompt_lookup_max": 3},
            "prompt_lookup_max must be at least 4",
        ),
        (NGRAM | {"quantization": "fp8"}, "no setting 'quantization'"),
    ],
)
def test_bad_settings_are_refused_by_name(config, cause):
    with refused(cause):
        EngineOptions(speculative_config=config)


def test_a_pooling_model_refuses_it(tiny_model):
    with refused("speculative_config is for models that generate"):
        small_llm(tiny_model, runner="pooling", speculative_config=NGRAM)
