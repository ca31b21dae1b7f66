"""Pooling through the engine: the same result however it is scheduled, and clear errors."""

import json

import numpy as np
import pytest

from jax_engine import LLM, PoolerConfig, PoolingParams
from jax_engine.serving.cli import main
from tests.support.helpers import (
    assert_no_page_is_held,
    poison_device_memory,
    random_prompts,
    recorded_compiles,
    refused,
    small_llm,
)
from tests.support.internals import scheduler_of
from tests.support.pooling import ENCODER, assert_close, data_of, unit
from tests.support.tiny_models import edit_tensors, write_model

TAG = 405
PROMPTS = random_prompts(45, 3, 24)
PROMPTS[0]["prompt_token_ids"][39:41] = [TAG, TAG]
RAW = PoolingParams(use_activation=False)
POOLINGS = {
    "LAST": lambda hidden, _: hidden[-1],
    "CLS": lambda hidden, _: hidden[0],
    "MEAN": lambda hidden, _: hidden.mean(axis=0),
    "MAX": lambda hidden, _: hidden.max(axis=0),
    "ALL": lambda hidden, _: hidden,
    "STEP": lambda hidden, prompt: hidden[np.equal(prompt["prompt_token_ids"], TAG)],
}


@pytest.fixture(scope="module")
def embedder(tiny_model):
    with small_llm(tiny_model, runner="pooling", max_num_batched_tokens=128) as llm:
        yield llm


@pytest.fixture(scope="module")
def hidden(embedder):
    """Each prompt whole, in one step. test_pooling_models.py compares that with transformers."""
    embedder.reset_prefix_cache()
    return data_of(embedder.encode(PROMPTS, RAW, pooling_task="token_embed"))


@pytest.fixture(scope="module")
def encoder_folder(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("encoder"))
    (folder / "config.json").write_text(json.dumps({**ENCODER, "model_type": "bert"}))
    return folder


def preempt_once(llm, monkeypatch):
    """A pooling request has all its pages from the start, so only a test can preempt one."""
    scheduler, preempted = scheduler_of(llm), []
    schedule = scheduler.schedule

    def schedule_after_preempting():
        for request in list(scheduler._running):
            if not preempted and 24 <= request.num_computed < len(request.tokens):
                scheduler._preempt(request)
                preempted.append(request)
        return schedule()

    monkeypatch.setattr(scheduler, "schedule", schedule_after_preempting)
    return preempted


@pytest.mark.parametrize("pooling", POOLINGS)
def test_the_result_is_the_same_in_chunks_from_the_cache_and_after_preemption(
    tiny_model, hidden, pooling, monkeypatch
):
    expected = [unit(POOLINGS[pooling](*pair)) for pair in zip(hidden, PROMPTS, strict=True)]
    config = PoolerConfig(pooling_type=pooling, step_tag_id=TAG)
    with small_llm(
        tiny_model, runner="pooling", pooler_config=config, max_num_batched_tokens=8
    ) as llm:
        poison_device_memory(llm)
        assert_close(llm.encode(PROMPTS), expected)
        again = llm.encode(PROMPTS)
        assert_close(again, expected)
        assert again[0].num_cached_tokens == (32 if pooling in ("LAST", "STEP") else 0)

        llm.reset_prefix_cache()
        preempted = preempt_once(llm, monkeypatch)
        assert_close(llm.encode(PROMPTS), expected)
        assert preempted
        assert_no_page_is_held(llm)


@pytest.mark.parametrize(
    "options",
    [{"tensor_parallel_size": 2}, {"cpu_offload_gb": 1e-9, "tensor_parallel_size": 2}],
    ids=str,
)
def test_and_on_two_devices_with_or_without_offload(tiny_model, hidden, options):
    with small_llm(
        tiny_model, runner="pooling", pooler_config={"pooling_type": "MEAN"}, **options
    ) as llm:
        assert_close(llm.embed(PROMPTS), [unit(each.mean(axis=0)) for each in hidden])
        assert_close(llm.encode(PROMPTS, RAW, pooling_task="token_embed"), hidden)


def test_quantization_offload_sharding_and_chunks_together(tiny_model):
    def embed(**options):
        with small_llm(tiny_model, runner="pooling", quantization="int4", **options) as llm:
            return llm.embed(PROMPTS)

    together = embed(tensor_parallel_size=2, cpu_offload_gb=1, max_num_batched_tokens=8)
    assert_close(together, data_of(embed()))


def test_each_prompt_has_its_own_parameters(embedder, hidden):
    params = [
        PoolingParams(step_tag_id=TAG, returned_token_ids=[5, 2], use_activation=False),
        PoolingParams(dimensions=4),
        PoolingParams(truncate_prompt_tokens=10, use_activation=False),
    ]
    expected = [hidden[0][39:41, [5, 2]], unit(hidden[1][:, :4]), hidden[2][:10]]
    assert_close(embedder.encode(PROMPTS, params, pooling_task="token_embed"), expected)


@pytest.mark.all_buckets
def test_nothing_compiles_after_warmup(encoder_folder):
    with small_llm(encoder_folder, load_format="dummy", max_num_batched_tokens=70) as llm:
        llm.warmup()
        with recorded_compiles() as compiles:
            for task in llm.supported_tasks:
                together = llm.encode(
                    random_prompts(1, 8, 9, 70, 33, 2, 2, 2, 2), pooling_task=task
                )
                assert_close(
                    llm.encode(random_prompts(1), pooling_task=task), data_of(together[:1])
                )
        assert not compiles
        # What a token of an encoder means depends on what follows it, so no prefix is shared.
        assert llm.embed(random_prompts(40) * 6)[-1].num_cached_tokens == 0


def test_a_nan_fails_its_request_alone(tmp_path, hidden):
    def curse(tensors):
        tensors["model.embed_tokens.weight"][409] = np.nan

    folder = edit_tensors(write_model(tmp_path), curse)
    with small_llm(folder, runner="pooling", pooler_config={"pooling_type": "MEAN"}) as llm:
        first, failed, last = llm.embed([PROMPTS[1], {"prompt_token_ids": [5, 409]}, PROMPTS[2]])
    assert_close([first, last], [unit(each.mean(axis=0)) for each in hidden[1:]])
    assert "NaN" in failed.error
    assert np.isnan(failed.outputs.embedding).all()


def test_empty_input(embedder):
    assert embedder.embed([]) == embedder.score("a", []) == embedder.score([], []) == []
    assert embedder.embed("")[0].prompt_token_ids == [0]  # The tokenizer's own first token.
    with refused("prompt 1: the prompt is empty"):
        embedder.embed(["a", {"prompt_token_ids": []}])


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda llm: llm.generate("a"), r"cannot generate: use embed\(\)"),
        (lambda llm: llm.chat([{"role": "user", "content": "a"}]), "cannot generate"),
        (lambda llm: llm.classify("a"), r"cannot do 'classify': use embed\(\)"),
        (lambda llm: llm.reward("a"), "no reward head"),
        (lambda llm: llm.encode("a", pooling_task="rank"), "pooling_task must be one of"),
        (lambda llm: llm.embed("dog " * 400), "max_model_len is 256.*truncate_prompt_tokens=-1"),
        (lambda llm: llm.embed("a" * 10**8), "100000000 characters"),
        (lambda llm: llm.embed("a", truncate_prompt_tokens=300), "is 300, but max_model_len"),
        (lambda llm: llm.embed("a", truncate_prompt_tokens=0), "at least 1, or -1"),
        (lambda llm: llm.embed({"prompt_token_ids": [410]}), "outside the vocabulary"),
        (lambda llm: llm.embed(["a", None]), "prompt 1: the prompt must be"),
        (lambda llm: llm.embed("a", pooling_params={}), "must be a PoolingParams"),
        (lambda llm: llm.embed("a", pooling_params=[RAW] * 2), "1 prompts but 2 pooling_params"),
        (lambda llm: llm.embed("a", pooling_params=PoolingParams(dimensions=73)), "gives 72"),
        (lambda llm: llm.embed("a", pooling_params=PoolingParams(step_tag_id=3)), "picks tokens"),
        (lambda llm: llm.encode("a", PoolingParams(returned_token_ids=[72])), "model's 72 outputs"),
        (lambda llm: llm.score(["a", "b"], ["c"] * 3), "2 queries for 3 documents"),
        (lambda llm: llm.score("a", "b", chat_template="x"), "scores by cosine"),
    ],
)
def test_a_bad_call(embedder, call, cause):
    with refused(cause):
        call(embedder)
    assert len(embedder.embed("a")[0].outputs.embedding) == 72


def test_a_model_of_the_other_kind(llm, tiny_model, encoder_folder):
    assert llm.supported_tasks == ("generate",)
    with refused("has no pooler: load it with runner='pooling'"):
        llm.embed("a")
    with refused("pooler_config needs a pooling model"):
        LLM(tiny_model, pooler_config={"pooling_type": "MEAN"})
    with refused("runner='generate' needs a generative model"):
        LLM(encoder_folder, runner="generate")
    with refused(r"max_num_batched_tokens \(8\) must be at least max_model_len \(70\)"):
        LLM(encoder_folder, max_num_batched_tokens=8)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"normalize": True}, "no field 'normalize'; these are: use_activation"),
        ({"pooling_type": "SUM"}, "pooling_type must be one of"),
        ({"pooling_type": "CLS", "seq_pooling_type": "MEAN"}, "disagree"),
        ({"dimensions": 99}, "gives 72"),
        ({"logit_sigma": 2}, "classifiers only"),
    ],
    ids=str,
)
def test_a_bad_pooler_config(tiny_model, config, cause):
    with refused(cause):
        LLM(tiny_model, runner="pooling", pooler_config=config)


def test_logits_are_calibrated_before_the_activation(encoder_folder):
    def classify(config):
        overrides = {"architectures": ["BertForSequenceClassification"], "num_labels": 1}
        options = {"load_format": "dummy", "hf_overrides": overrides, "max_num_batched_tokens": 70}
        with small_llm(encoder_folder, pooler_config=config, **options) as llm:
            return llm.classify("a")[0].outputs.probs[0]

    logit = classify({"use_activation": False})
    expected = 1 / (1 + np.exp(-(logit - 0.5) / 0.25))
    assert classify({"logit_mean": 0.5, "logit_sigma": 0.25}) == pytest.approx(expected)


def test_the_benchmark(tiny_model, capsys, monkeypatch):
    from jax_engine.serving.bench import workloads

    monkeypatch.setitem(workloads.TEXT_COUNTS, "embed", 5)
    words = [
        "bench",
        str(tiny_model),
        "--runner=pooling",
        "--pooler-config",
        '{"pooling_type": "CLS"}',
    ]
    assert main([*words, "--runs=1", "--json", "--max-num-batched-tokens=8"]) == 0
    [row] = json.loads(capsys.readouterr().out)["results"]
    assert (row["workload"], row["requests"]) == ("embed", 5)
    assert row["texts_per_s"] == pytest.approx(5 / row["seconds"])
