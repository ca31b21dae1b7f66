"""Log-probabilities, logits and hidden states as arrays."""

import asyncio
import tracemalloc

import numpy as np
import pytest

from jax_engine import AsyncLLM
from tests.support import oracle
from tests.support.adapters import write_adapter
from tests.support.families import config_of
from tests.support.helpers import (
    SMALL_LIMITS,
    generate,
    greedy,
    prompt_logprobs_of,
    random_prompts,
    refused,
    small_llm,
)
from tests.support.internals import preempted_once
from tests.support.tiny_models import CONFIG, edit_tensors, write_any_model, write_model

CLOSE = {"atol": 1e-4, "rtol": 0}


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("gemma 3", {"tensor_parallel_size": 2}),
        ("qwen3 moe", {"data_parallel_size": 2, "cpu_offload_gb": 1e-6}),
    ],
)
def test_the_arrays_match_transformers(tmp_path, case, options):
    import torch

    folder = write_any_model(tmp_path, config_of(case))
    network, prompts = oracle.load(folder), random_prompts(70, 1, 21, 40, vocab_size=130)
    starts, layers = [0, 0, -5, 33], [0, 2, -1, -3]
    with small_llm(folder, skip_tokenizer_init=True, hidden_state_layers=layers, **options) as llm:
        generate(llm, prompts[3], greedy(1))
        results = llm.forward(prompts, logits=True, hidden_states=layers, start=starts)
    assert results[3].num_cached_tokens == 32
    for result, start in zip(results, starts, strict=True):
        ids = result.prompt_token_ids
        with torch.no_grad():
            expected = network(torch.tensor([ids]), output_hidden_states=True)
        np.testing.assert_allclose(result.logits, expected.logits[0, start:], **CLOSE)
        logprobs = oracle.prompt_logprobs(network, ids)[start % len(ids) :]
        np.testing.assert_allclose(result.logprobs, logprobs, **CLOSE)
        for layer in layers:
            hidden = expected.hidden_states[layer][0, start:]
            np.testing.assert_allclose(result.hidden_states[layer], hidden, **CLOSE)


def test_it_shares_steps_with_generation_adapters_and_drafts(tiny_model, tmp_path, llm):
    prompts, adapter = random_prompts(50, 9), write_adapter(tmp_path, 0)
    with small_llm(tiny_model, lora=tmp_path) as merged:
        expected = [
            *merged.forward(prompts[:1], logits=True),
            *llm.forward(prompts[1:], logits=True),
        ]
    [scored] = generate(llm, prompts[1], greedy(30, prompt_logprobs=0))
    np.testing.assert_allclose(expected[1].logprobs, prompt_logprobs_of(scored), **CLOSE)
    drafts = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1}

    async def run():
        options = {"enable_lora": True, "speculative_config": drafts, **SMALL_LIMITS}
        async with AsyncLLM(tiny_model, **options) as engine:
            adapters = [adapter, None]
            with preempted_once(engine, 20), await engine.submit(prompts[1], greedy(30)) as stream:
                results = await engine.forward(prompts, logits=True, lora_request=adapters)
                return results, await stream.finish()

    results, [generated] = asyncio.run(run())
    assert generated.outputs[0].token_ids == scored.outputs[0].token_ids
    for result, reference in zip(results, expected, strict=True):
        np.testing.assert_allclose(result.logits, reference.logits, **CLOSE)


def test_logits_take_little_more_memory_than_their_own(tmp_path):
    folder = write_any_model(tmp_path, {**CONFIG, "vocab_size": 49152})
    with small_llm(folder, skip_tokenizer_init=True) as llm:
        llm.forward(random_prompts(64), logits=True)
        tracemalloc.start()
        [result] = llm.forward(random_prompts(64), logits=True)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert result.logits.shape == (64, 49152)
    assert result.logits.nbytes <= peak < 1.5 * result.logits.nbytes


def test_a_nan_fails_its_own_prompt(tmp_path, llm):
    folder = edit_tensors(
        write_model(tmp_path), lambda x: x["model.embed_tokens.weight"][5].fill(np.nan)
    )
    prompts = [{"prompt_token_ids": [3, 5, 4]}, {"prompt_token_ids": [3, 6, 4]}]
    bad, good = small_llm(folder).forward(prompts, logits=True, hidden_states=[-1])
    assert "NaN" in bad.error
    assert all(np.isnan(x).all() for x in (bad.logprobs, bad.logits, bad.hidden_states[-1]))
    np.testing.assert_array_equal(good.logits, llm.forward(prompts[1], logits=True)[0].logits)


def test_bad_arguments_are_refused_by_name(tiny_model, llm):
    for arguments, cause in [
        ({"hidden_states": [1]}, "hidden_state_layers"),
        ({"hidden_states": True}, "hidden_states must be a list"),
        ({"start": 4}, "prompt 0: start must be a position among the prompt's 4"),
        ({"start": [0, 1]}, "1 prompts but 2 starts"),
        ({"logits": "yes"}, "logits must be"),
    ]:
        with refused(cause):
            llm.forward(random_prompts(4), **arguments)
    with refused("hidden_state_layers has 4, and there are 3 layers"):
        small_llm(tiny_model, hidden_state_layers=[4])
