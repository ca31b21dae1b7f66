"""Models with recurrent layers, against transformers. See also the scheduler's tests."""

import itertools
import json
from unittest import mock

import pytest

import jax_engine
from jax_engine import ModelError
from jax_engine.requests.generation.constraints import Constraints
from jax_engine.requests.interface import PendingMask
from tests.support import oracle
from tests.support.configs import QWEN35_27B
from tests.support.families import config_of, random_network
from tests.support.helpers import (
    assert_no_page_is_held,
    generate,
    greedy,
    poison_device_memory,
    random_prompts,
    refused,
    seeded,
    tokens_of,
)
from tests.support.internals import draft_counts_of, kv_caches_of, preempted_once
from tests.support.quantized import logits_llm

NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "adaptive": False}


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    network = random_network(config_of("qwen3.5") | {"max_position_embeddings": 2200})
    network.save_pretrained(folder)
    return folder, network


def ids_of(*lengths, seed=0):
    return [x["prompt_token_ids"] for x in random_prompts(*lengths, seed=seed, vocab_size=100)]


@pytest.mark.oracle
def test_a_second_turn_and_a_shared_system_prompt_hit(hybrid):
    folder, network = hybrid
    first, generation_prompt, question, system = ids_of(1996, 4, 20, 1000)

    def cached_tokens(*parts):
        [result] = generate(
            llm, {"prompt_token_ids": [*itertools.chain(*parts)]}, greedy(40, logprobs=-1)
        )
        assert oracle.largest_error(network, result) < 1e-4
        return result.num_cached_tokens, result.outputs[0].token_ids

    with logits_llm(folder, max_num_seqs=8, max_num_batched_tokens=512) as llm:
        assert sum(a.nbytes for a in kv_caches_of(llm)) == llm.memory_plan.kv_pool_bytes
        _, answer = cached_tokens(first, generation_prompt)
        # One template keeps all of the first turn. Another drops its <think>, and what follows.
        kept, _ = cached_tokens(first, generation_prompt, answer, question)
        dropped, _ = cached_tokens(first, answer[20:], question)
        shared = [cached_tokens(system, *ids_of(30, seed=seed))[0] for seed in (1, 2, 3)]
    print(f"\nSecond turns reuse {kept} and {dropped} tokens, and a system prompt {shared}")
    assert (kept, dropped) == (2032, 1984)
    assert shared == [0, 896, 992]


@pytest.mark.oracle
@pytest.mark.parametrize(
    "options", [{"tensor_parallel_size": 2}, {"attention_backend": "xla"}], ids=str
)
def test_drafts_preemption_samples_and_late_masks_at_once(hybrid, options, monkeypatch):
    (folder, network), turns = hybrid, itertools.count()

    def sometimes_late(constraints, drafts):
        """Such a mask is not done in its step, and is by the next."""
        late = mock.Mock(**{"done.side_effect": itertools.chain([False], itertools.repeat(True))})
        return PendingMask(late, is_slow=True) if next(turns) % 3 == 0 else None

    monkeypatch.setattr(Constraints, "pending_mask", sometimes_late)
    monkeypatch.setattr("jax_engine.engine.core.futures", mock.Mock())
    # With so few tokens to choose from, about half of the drafts are right.
    few = {"allowed_token_ids": [5, 6], "logprobs": -1, "n": 3, "temperature": 2}
    prompts = [{"prompt_token_ids": [*ids, 5, 6, 6, 5, 5]} for ids in ids_of(40, 3)]
    params = [seeded(1, 32, **few), seeded(2, 32, min_tokens=1, **few)]
    with logits_llm(folder, max_model_len=128, speculative_config=NGRAM, **options) as llm:
        poison_device_memory(llm)
        with preempted_once(llm, at_length=60):
            results = generate(llm, prompts, params)
        assert_no_page_is_held(llm)
        assert draft_counts_of(llm)[1] > 20
    assert len({*map(tuple, tokens_of(results))}) == 6
    assert max(oracle.largest_error(network, result) for result in results) < 1e-4


def test_the_plan_of_qwen35_27b_counts_its_states(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN35_27B))
    report = jax_engine.plan(tmp_path, "h200")
    plan = report.memory
    print(f"\n{report}")
    # 48 layers have 48 heads of 128 by 128 floats, and a little for the convolution.
    assert 144 < plan.recurrent_state_bytes / plan.recurrent_states / 2**20 < 151
    assert 0.48 < plan.recurrent_state_bytes / plan.kv_pool_bytes <= 0.5
    assert "recurrent states" in str(plan)
    longer = jax_engine.plan(tmp_path, "h200", max_model_len=262_144, gpu_memory_utilization=0.75)
    assert longer.fits
    assert longer.memory.recurrent_states < plan.recurrent_states


def test_a_model_without_attention_is_refused(tmp_path):
    config = config_of("qwen3.5") | {"num_hidden_layers": 1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with refused("needs at least one attention layer", ModelError):
        logits_llm(tmp_path)
