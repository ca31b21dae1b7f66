"""A NaN ends its own request, with the cause, and touches no other."""

import numpy as np
import pytest

from jax_engine import SamplingParams
from tests.support.helpers import (
    assert_no_page_is_held,
    assert_same_outputs,
    first_output,
    generate,
    greedy,
    output_logprobs_of,
    pool_bytes_for,
    random_prompts,
    seeded,
    small_llm,
)
from tests.support.tiny_models import EOS, VOCAB_SIZE, edit_tensors, write_model

CURSED = VOCAB_SIZE - 1  # Its embedding is not finite. No random prompt holds it.
NEIGHBOURS = random_prompts(20, 5, 37)
NEIGHBOUR_PARAMS = seeded(logprobs=0, top_p=0.9, logit_bias={CURSED: -100})
STEM = random_prompts(40, seed=1)[0]["prompt_token_ids"]


def broken_model(folder, tensor, index, value=np.nan):
    return edit_tensors(
        write_model(folder), lambda tensors: tensors[tensor].__setitem__(index, value)
    )


@pytest.fixture(
    scope="module", params=[("auto", np.nan), ("auto", np.inf), ("xla", np.nan)], ids=str
)
def cursed_llm(request, tmp_path_factory, _shared_llm):
    kernel, value = request.param
    folder = broken_model(
        tmp_path_factory.mktemp("cursed"), "model.embed_tokens.weight", (CURSED, 3), value
    )
    pool = pool_bytes_for(_shared_llm, 192) if kernel == "auto" else None
    with small_llm(folder, attention_backend=kernel, kv_cache_memory_bytes=pool) as llm:
        yield llm


@pytest.mark.parametrize(
    ("ids", "params", "tokens_before"),
    [
        ([CURSED, *STEM, *STEM], seeded(prompt_logprobs=1), []),
        ([*STEM, CURSED], seeded(top_k=5, top_p=0.5, n=2), []),
        (STEM, greedy(allowed_token_ids=[CURSED]), [CURSED]),
    ],
    ids=["in the first chunk", "at the prompt's end", "while decoding"],
)
def test_only_the_affected_request_fails(llm, cursed_llm, ids, params, tokens_before):
    expected = generate(llm, NEIGHBOURS, NEIGHBOUR_PARAMS)
    cursed_llm.reset_prefix_cache()
    prompts = [NEIGHBOURS[0], {"prompt_token_ids": ids}, *NEIGHBOURS[1:]]
    results = generate(
        cursed_llm, prompts, [NEIGHBOUR_PARAMS, params, NEIGHBOUR_PARAMS, NEIGHBOUR_PARAMS]
    )
    for output in results.pop(1).outputs:
        assert (output.finish_reason, output.token_ids) == ("error", tokens_before)
        assert "NaN or infinity" in output.error
    assert_same_outputs(results, expected)
    assert_no_page_is_held(cursed_llm)

    # Nothing of it is cached, and its pages do no harm to their next users.
    assert generate(cursed_llm, {"prompt_token_ids": ids[:33]}, greedy(1))[0].num_cached_tokens == 0
    later = random_prompts(33, 49, 17, 1, 65, 3, seed=2)
    assert_same_outputs(
        generate(cursed_llm, later, NEIGHBOUR_PARAMS), generate(llm, later, NEIGHBOUR_PARAMS)
    )


@pytest.mark.parametrize(
    ("tensor", "place"),
    [
        ("model.embed_tokens.weight", "the embedding"),
        ("model.layers.0.self_attn.k_proj.weight", "layer 0"),
        ("model.layers.1.self_attn.v_proj.weight", "layer 1"),
        ("model.layers.2.mlp.down_proj.weight", "layer 2"),
        ("model.norm.weight", "the final norm"),
        ("lm_head.weight", "the output head"),
    ],
)
def test_the_debug_option_names_the_first_place(tmp_path, tensor, place):
    with small_llm(broken_model(tmp_path, tensor, 5), debug_nans=True) as llm:
        output = first_output(llm, {"prompt_token_ids": [4, 5, 6]}, greedy(1))
    assert output.error == f"the model produced NaN or infinity in {place}"


def test_the_debug_option_changes_no_output(llm, tiny_model):
    with small_llm(tiny_model, debug_nans=True) as traced:
        assert_same_outputs(
            generate(traced, NEIGHBOURS, NEIGHBOUR_PARAMS),
            generate(llm, NEIGHBOURS, NEIGHBOUR_PARAMS),
        )


def test_extreme_settings_share_a_batch_and_stay_finite(llm_in_mode):
    settings = [
        {"temperature": 0},
        {"temperature": 1e-6},
        {"top_k": 1},
        {"top_p": 1e-300},
        {"min_p": 1},
        {"temperature": 1, "top_k": 10**12},
        {"allowed_token_ids": [0], "top_p": 0.5, "top_k": 9},
        {"temperature": 0.01, "repetition_penalty": 1e-20, "logit_bias": {STEM[0]: 1e9}},
    ]
    params = [seeded(max_tokens=6, logprobs=0, **fields) for fields in settings]
    results = generate(
        llm_in_mode("processed_logprobs"), [{"prompt_token_ids": STEM}] * len(params), params
    )
    outputs = [result.outputs[0] for result in results]
    assert all(
        np.isfinite(output_logprobs_of(output)).all() and len(output.token_ids) == 6
        for output in outputs
    )
    assert [output.token_ids for output in outputs[1:5]] == [outputs[0].token_ids] * 4
    assert outputs[5].token_ids != outputs[0].token_ids
    assert (outputs[6].token_ids, outputs[6].cumulative_logprob) == ([0] * 6, 0)
    assert outputs[7].token_ids == [STEM[0]] * 6


@pytest.mark.parametrize("temperature", [0, 1])
def test_settings_that_leave_no_token_fail_their_own_request(llm, temperature):
    impossible = SamplingParams(allowed_token_ids=[EOS], min_tokens=2, temperature=temperature)
    failed, neighbour = generate(llm, NEIGHBOURS[:2], [impossible, NEIGHBOUR_PARAMS])
    assert failed.outputs[0].error == "its sampling parameters leave no token to choose"
    assert_same_outputs([neighbour], generate(llm, NEIGHBOURS[1], NEIGHBOUR_PARAMS))
