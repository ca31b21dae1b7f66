"""Draft models, MTP and EAGLE-3: what they draft, and that they change no output."""

import asyncio
import dataclasses
import json

import jax
import numpy as np
import pytest

from jax_engine import AsyncLLM, ModelError, StructuredOutputsParams, plan
from jax_engine.programs.speculation import DraftingStep
from jax_engine.sampling.sampler import Sampler
from tests.support import drafters, tiny_models
from tests.support.helpers import (
    SMALL_LIMITS,
    assert_no_page_is_held,
    assert_same_outputs,
    generate,
    greedy,
    poison_device_memory,
    random_prompts,
    refused,
    seeded,
    small_llm,
    tokens_of,
)
from tests.support.internals import draft_counts_of, preempted_once, scheduler_of

ALWAYS = {"num_speculative_tokens": 3, "adaptive": False}
PROMPTS = random_prompts(5, 45, 20, 9, vocab_size=120)
# With few tokens to choose from, even a random drafter is often right.
FEW = {"allowed_token_ids": [5, 6, 7], "temperature": 2, "logprobs": 1}
PARAMS = [
    greedy(20, logprobs=1, repetition_penalty=1.3, logit_bias={9: 4}),
    seeded(1, 30, n=2, frequency_penalty=0.3, prompt_logprobs=0, **FEW),
    seeded(2, 30, min_tokens=12, stop_token_ids=[7], **FEW),
    seeded(3, 25, logprobs=0, structured_outputs=StructuredOutputsParams(regex="[ab]{40}")),
]


def assert_unchanged(llm, expected):
    poison_device_memory(llm)
    with preempted_once(llm, at_length=30):
        assert_same_outputs(generate(llm, PROMPTS, PARAMS), expected)
    again = generate(llm, PROMPTS[1], dataclasses.replace(PARAMS[1], prompt_logprobs=None))
    assert tokens_of(again) == tokens_of(expected[1:2])
    assert again[0].num_cached_tokens == 32
    assert_no_page_is_held(llm)
    drafted, accepted = draft_counts_of(llm)
    assert 20 < accepted < drafted


@pytest.fixture(scope="module")
def expected(_shared_llm):
    return generate(_shared_llm, PROMPTS, PARAMS)


@pytest.fixture(scope="module")
def small_model(tmp_path_factory):
    sizes = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 2}
    return tiny_models.write_model(tmp_path_factory.mktemp("small"), num_key_value_heads=1, **sizes)


@pytest.fixture
def drawn(monkeypatch):
    """Records each step's first chunk with its drafts, and the logits that they came from."""
    steps, logits, sample, read = [], [], Sampler.sample, DraftingStep.read

    def record_logits(self, rows, *arguments):
        if len(rows) == 1:  # The target's sampler has a row for each draft.
            jax.debug.callback(lambda own: logits.append(np.asarray(own[0])), rows)
        return sample(self, rows, *arguments)

    def record_step(self):
        steps.append((chunk := self.output.chunks[0], self.drafts(chunk)))
        return read(self)

    monkeypatch.setattr(Sampler, "sample", record_logits)
    monkeypatch.setattr(DraftingStep, "read", record_step)
    monkeypatch.setattr("jax_engine.runner.compiler.Compiler.describe", lambda *_: None)
    return steps, logits


def assert_drafts_as(reference, llm, drawn):
    [result] = generate(llm, PROMPTS[1], seeded(0, 24, **FEW))
    jax.effects_barrier()
    ids, (steps, logits) = result.prompt_token_ids + result.outputs[0].token_ids, drawn
    wanted = [drafters.draft_logits(reference, ids[: x.end], own[:-1]) for x, own in steps if own]
    wanted = np.concatenate(wanted)
    assert len(wanted) > 20
    assert draft_counts_of(llm)[1] > 4
    np.testing.assert_allclose(logits[1 : 1 + len(wanted)], wanted, atol=1e-4, rtol=0)


@pytest.mark.oracle
@pytest.mark.parametrize("case", ["qwen3.5 moe", "deepseek-v3"])
@pytest.mark.all_buckets
def test_mtp_drafts_as_transformers_does_and_changes_no_output(case, tmp_path, tiny_model, drawn):
    reference = drafters.MtpReference(tmp_path, case)
    options = {"tokenizer": tiny_model, "max_model_len": 96}
    with small_llm(tmp_path, **options) as plain:
        expected = generate(plain, PROMPTS, PARAMS)
    for each in drawn:
        each.clear()
    with small_llm(tmp_path, speculative_config={"method": "mtp", **ALWAYS}, **options) as llm:
        assert_drafts_as(reference, llm, drawn)
        assert_unchanged(llm, expected)


@pytest.mark.oracle
@pytest.mark.parametrize("speculators", [False, True])
@pytest.mark.all_buckets
def test_eagle3_drafts_as_its_reference_does(tiny_model, tmp_path, drawn, speculators):
    from tests.support import oracle

    head = drafters.write_eagle3(tmp_path, speculators=speculators)
    reference = drafters.Eagle3Reference(head, oracle.load(tiny_model))
    with small_llm(tiny_model, speculative_config={"model": head, **ALWAYS}) as llm:
        assert_drafts_as(reference, llm, drawn)


@pytest.mark.both_versions
def test_eagle3_changes_no_output_on_two_devices(tiny_model, tmp_path, expected):
    config = {"method": "eagle3", "model": drafters.write_eagle3(tmp_path), **ALWAYS}
    options = {"tensor_parallel_size": 2, "cpu_offload_gb": 1e-6}
    with small_llm(tiny_model, speculative_config=config, **options) as llm:
        assert_unchanged(llm, expected)


def test_a_quantized_draft_model_changes_no_output_and_outlasts_new_weights(
    tiny_model, small_model, expected
):
    config = {"model": small_model, "quantization": "int8", **ALWAYS}
    with small_llm(tiny_model, speculative_config=config, kv_offloading_size=0.01) as llm:
        llm.sleep(level=2)
        llm.update_weights(tiny_model)
        llm.wake_up()
        assert_unchanged(llm, expected)
        assert "jax_engine_drafter" not in llm.model_info.config


def test_replicas_draft_and_masks_are_computed_beside_them(tiny_model, small_model, expected):
    async def run():
        options = {"speculative_config": {"model": small_model, **ALWAYS}, "data_parallel_size": 2}
        async with AsyncLLM(tiny_model, **SMALL_LIMITS, **options) as llm:
            results = await (await llm.submit(PROMPTS, PARAMS)).finish()
            assert all(each.speculator.counts.drafts for each in scheduler_of(llm).replicas)
            return results, llm.stats

    results, stats = asyncio.run(run())
    assert_same_outputs(results, expected)
    assert (
        stats.draft_tokens > stats.drafts > stats.accepted_tokens[0] > stats.accepted_tokens[2] > 0
    )


def test_stop_strings_and_thinking_budgets_hold_within_accepted_drafts(llm, tiny_model):
    text = generate(llm, PROMPTS[0], greedy(20))[0].outputs[0].text
    stops = [greedy(20, stop=[text[start : start + 3]]) for start in range(8, 12)]
    tags = {"thinking_start": "The", "thinking_end": " the dog"}
    params = [*stops, *(greedy(12, thinking_token_budget=count, **tags) for count in (2, 3))]
    prompts = [PROMPTS[0]] * 4 + ["The"] * 2
    with small_llm(tiny_model, speculative_config={"model": tiny_model, **ALWAYS}) as drafting:
        ours, theirs = (generate(each, prompts, params) for each in (drafting, llm))
    assert tokens_of(ours) == tokens_of(theirs)
    assert [each.outputs[0].text for each in ours] == [each.outputs[0].text for each in theirs]
    assert " the dog" in ours[-1].outputs[0].text


def test_a_wrong_draft_that_gives_nan_fails_no_request(tmp_path, small_model, expected, tiny_model):
    def poison(tensors):
        tensors["model.embed_tokens.weight"][unused] = np.nan

    unused = sorted({*range(3, 400)} - {*PROMPTS[0]["prompt_token_ids"], *tokens_of(expected)[0]})
    folder = tiny_models.edit_tensors(tiny_models.write_model(tmp_path), poison)
    with small_llm(folder, speculative_config={"model": small_model, **ALWAYS}) as llm:
        assert_same_outputs(generate(llm, PROMPTS[0], PARAMS[0]), expected[:1])


def test_the_plan_counts_the_drafter(tiny_model, small_model):
    config = {"model": small_model, **ALWAYS}
    plain, small = (plan(each, "v6e-1").memory for each in (tiny_model, small_model))
    both = plan(tiny_model, "v6e-1", speculative_config=config).memory
    assert both.drafter_bytes == small.weight_bytes == both.weight_bytes - plain.weight_bytes
    assert both.kv_pool_bytes == plain.kv_pool_bytes + small.kv_pool_bytes
    assert "drafter" in str(both)


def test_a_drafter_that_does_not_suit_is_refused_by_name(tiny_model, tmp_path):
    def load(**config):
        small_llm(tiny_model, speculative_config=config | ALWAYS)

    with refused("vocabulary of 500 tokens, and the model one of 410", ModelError):
        load(model=tiny_models.write_model(tmp_path / "other", vocab_size=500))
    with refused("for a model of hidden size 64, and this one has 72", ModelError):
        load(model=drafters.write_eagle3(tmp_path / "wide", target_hidden_size=64))
    with refused(r"reads layers \[1, 2, 9\]", ModelError):
        load(
            model=drafters.write_eagle3(
                tmp_path / "deep", eagle_aux_hidden_state_layer_ids=[1, 2, 9]
            )
        )
    weights = (head := drafters.write_eagle3(tmp_path / "cut")) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-99])
    with refused("truncated or damaged", ModelError):
        load(model=head)
    with refused("'mtp' needs a model of the Qwen3.5"):
        load(method="qwen3_next_mtp")
    hybrid = {**tiny_models.CONFIG, "model_type": "qwen3_5_text", "architectures": None}
    (tmp_path / "config.json").write_text(json.dumps(hybrid | {"num_hidden_layers": 4}))
    with refused("no recurrent layers"):
        load(model=tmp_path)
    (tmp_path / "model.safetensors").symlink_to(tiny_model / "model.safetensors")
    with refused("has no multi-token prediction layer", ModelError):
        small_llm(tmp_path, speculative_config={"method": "mtp", **ALWAYS})
