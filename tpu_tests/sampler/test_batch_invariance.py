"""With `batch_invariant`, a request has one set of bits, whatever else the engine does."""

import contextlib
import dataclasses
import random

import numpy as np
import pytest

from jax_engine import JaxEngineError
from jax_engine.programs.sampling import Score
from tests.support.families import config_of
from tests.support.helpers import (
    generate,
    output_logprobs_of,
    prompt_logprobs_of,
    random_prompts,
    refused,
    seeded,
    small_llm,
)
from tests.support.internals import preempted_once, scheduler_of
from tests.support.tiny_models import CONFIG, write_any_model

OPTIONS = {"batch_invariant": True, "dtype": "bfloat16", "skip_tokenizer_init": True}
WIDE = {**CONFIG, "hidden_size": 288, "intermediate_size": 320, "vocab_size": 3000}
DRAFTS = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
XLA = {"attention_backend": "xla", "matmul_backend": "xla"}


def bits(values):
    return np.float32(values).tobytes()


@pytest.mark.usefixtures("default_compiler")
@pytest.mark.parametrize(
    ("config", "options", "schedules"),
    [
        pytest.param(WIDE, {}, 200, id="dense"),
        pytest.param(config_of("qwen3 moe"), {}, 200, id="experts"),
        pytest.param(WIDE, {"quantization": "int4", "kv_cache_dtype": "int8"}, 200, id="quantized"),
        pytest.param(
            config_of("gemma 3"),
            {"tensor_parallel_size": 3, "speculative_config": DRAFTS, **XLA},
            30,
            id="as on an accelerator",
        ),
    ],
)
def test_random_schedules_give_one_set_of_bits(tmp_path, config, options, schedules):
    folder = write_any_model(tmp_path, config)
    llm = small_llm(folder, max_num_seqs=11, max_num_batched_tokens=64, **OPTIONS, **options)
    [prompt], params = random_prompts(37, vocab_size=130), seeded(1, 14, logprobs=0, top_p=0.9)
    [alone] = generate(llm, prompt, params)[0].outputs
    whole = {"prompt_token_ids": prompt["prompt_token_ids"] + alone.token_ids}
    [arrays] = llm.forward(whole, use_tqdm=False)
    assert bits(arrays.logprobs[36:]) == bits(output_logprobs_of(alone))
    scheduler, limits, cached = scheduler_of(llm), scheduler_of(llm).config, set()
    for seed in range(schedules):
        rng = random.Random(seed)
        if rng.random() < 0.6:
            llm.reset_prefix_cache()
        tokens = rng.choice([11, 12, 29, 64])
        scheduler.config = dataclasses.replace(limits, max_num_batched_tokens=tokens)
        lengths = [rng.randint(1, 30) for _ in range(rng.choice([0, 1, 3, 12]))]
        others = random_prompts(*lengths, seed=seed, vocab_size=130)
        work = [(each, seeded(seed, rng.randint(1, 12))) for each in others]
        work += [(prompt, params), (whole, seeded(0, 1, prompt_logprobs=0))][: rng.randint(1, 2)]
        rng.shuffle(work)
        with preempted_once(llm, 45) if seed % 4 == 0 else contextlib.nullcontext():
            results = generate(llm, *map(list, zip(*work, strict=True)))
        for (given, _), result in zip(work, results, strict=True):
            if given is prompt:
                cached.add(result.num_cached_tokens)
                assert result.outputs[0].token_ids == alone.token_ids, seed
                assert bits(output_logprobs_of(result.outputs[0])) == bits(arrays.logprobs[36:])
            elif given is whole:
                assert bits(prompt_logprobs_of(result)) == bits(arrays.logprobs), seed
    assert {0, 32} <= cached
    llm.close()


def test_the_start_up_check_refuses_a_device_that_differs_by_one_bit(tiny_model, monkeypatch):
    class Skewed(Score):
        def __call__(self, *arguments):
            changes, scores = super().__call__(*arguments)
            return changes, scores._replace(
                top=scores.top * (1 + 2**-23), chosen=scores.chosen * (1 + 2**-23)
            )

    monkeypatch.setattr("jax_engine.programs.generation.Score", Skewed)
    with refused("batch_invariant failed its check .* as a prompt", JaxEngineError):
        small_llm(tiny_model, **OPTIONS)


@pytest.mark.parametrize(
    ("case", "options", "cause"),
    [
        ("qwen3.5", {}, "recurrent layers"),
        ("phi-4-mini", {}, "LongRoPE"),
        ("qwen3", {"runner": "pooling"}, "a pooling model"),
        ("qwen3 moe", {"enable_expert_parallel": True, "data_parallel_size": 2}, "enable_expert"),
    ],
)
def test_what_cannot_be_invariant_is_refused_by_name(tmp_path, case, options, cause):
    with refused(f"batch_invariant is not supported with {cause}"):
        small_llm(write_any_model(tmp_path, config_of(case)), **OPTIONS, **options)
