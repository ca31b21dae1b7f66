"""The step as it is built for an accelerator, run on the CPU."""

import json

import jax
import numpy as np
import pytest
from jax.experimental import pallas as pl
from safetensors.numpy import load_file

from jax_engine.config import engine_config
from jax_engine.console import notice
from jax_engine.models_flax.context import BuildContext
from jax_engine.models_flax.params.sharding import AllReduce
from jax_engine.pallas_kernels.matmul.gpu import GpuMatmul
from jax_engine.platforms import kernels
from jax_engine.platforms.platform import GPU
from jax_engine.runner import self_check
from jax_engine.sampling.draw import largest
from tests.support import families, gpu_interpreter, quantized
from tests.support.helpers import (
    assert_same_outputs,
    assert_same_weights,
    generate,
    greedy,
    prompt_logprobs_of,
    random_prompts,
    seeded,
    small_llm,
)
from tests.support.tiny_models import write_model

pytestmark = [pytest.mark.newest_only, pytest.mark.usefixtures("no_races")]


def override_the_context(monkeypatch, **changes):
    monkeypatch.setattr(engine_config, "BuildContext", lambda **own: BuildContext(**own | changes))


def use_a_gpus_loops_and_sampler(monkeypatch):
    override_the_context(monkeypatch, nests_loops=GPU.nests_loops)
    sampler = engine_config.make_sampler
    monkeypatch.setattr(engine_config, "make_sampler", lambda *own: sampler(*own[:2], GPU))


@pytest.fixture
def cuda_kernels(monkeypatch):
    def attention(*arguments, original=kernels.choose_attention):
        return gpu_interpreter.attention(**original(*arguments).settings)

    use_a_gpus_loops_and_sampler(monkeypatch)
    monkeypatch.setattr(kernels, "choose_attention", attention)
    monkeypatch.setattr(kernels, "choose_matmul", lambda _, t, __: gpu_interpreter.matmul(dtype=t))
    monkeypatch.setattr(self_check, "CHECKED_KERNELS", ())  # It has tests of its own.


def test_a_dense_model_generates_the_same_tokens_on_the_cuda_kernels(llm, tiny_model, request):
    prompts, params = random_prompts(3, 35), greedy(3, logprobs=0, prompt_logprobs=0)
    expected = generate(llm, prompts, params)
    request.getfixturevalue("cuda_kernels")
    with small_llm(tiny_model) as interpreted:
        assert (interpreted.info.attention_kernel, interpreted.info.matmul_kernel) == ("cuda",) * 2
        assert_same_outputs(generate(interpreted, prompts, params), expected)


@pytest.mark.parametrize("name", ["awq", "gptq-experts-desc-act"])
def test_so_do_4_bit_weights_and_experts(name, request):
    (ids, logits), folder = quantized.expected_of(name), quantized.FOLDER / name
    prompt, params = {"prompt_token_ids": ids[:8].tolist()}, greedy(3, prompt_logprobs=-1)
    with quantized.logits_llm(folder) as usual:
        expected = generate(usual, prompt, params)
    request.getfixturevalue("cuda_kernels")
    with quantized.logits_llm(folder) as llm:
        assert llm.info.matmul_kernel == "cuda"
        [result] = generate(llm, prompt, params)
    assert_same_outputs([result], expected)
    np.testing.assert_allclose(quantized.logits_in(result), logits[:7], atol=1e-4, rtol=0)


@pytest.mark.usefixtures("cuda_kernels")
@pytest.mark.parametrize("options", [{"quantization": "int4"}, {"dtype": "bfloat16"}], ids=str)
def test_weights_packed_for_cuda_can_be_replaced(tmp_path, monkeypatch, options):
    monkeypatch.setattr(kernels, "choose_matmul", lambda _, t, __: GpuMatmul(dtype=t).for_experts())
    folder = write_model(tmp_path)
    options = {"skip_tokenizer_init": True, "tensor_parallel_size": 2, **options}
    with (
        small_llm(folder, **options) as loaded,
        small_llm(folder, load_format="dummy", **options) as llm,
    ):
        for name, values in load_file(folder / "model.safetensors").items():
            llm.update_weights({name: values})
        assert_same_weights(llm, loaded)


@pytest.mark.parametrize("mode", ["raw_logprobs", "processed_logprobs"])
def test_an_accelerators_sampler_gives_the_same_seeded_tokens(tiny_model, monkeypatch, mode):
    settings = [
        {"temperature": 0, "frequency_penalty": 0.5},
        {},
        {"top_k": 7, "temperature": 1.5},
        {"top_p": 0.8, "logit_bias": {5: 3.0}},
        {"top_k": 50, "top_p": 0.9, "min_p": 0.02, "repetition_penalty": 1.3},
        {"allowed_token_ids": [5, 6, 300], "min_tokens": 4, "ignore_eos": False},
    ]
    params = [seeded(seed, logprobs=2, **fields) for seed, fields in enumerate(settings)]
    prompts, options = (
        random_prompts(*[5] * len(params)),
        {"logprobs_mode": mode, "max_logprobs": 2},
    )
    with small_llm(tiny_model, **options) as usual:
        expected = generate(usual, prompts, params)
    use_a_gpus_loops_and_sampler(monkeypatch)
    with small_llm(tiny_model, **options) as llm:
        results = generate(llm, prompts, params)
    assert_same_outputs(results, expected)
    for result, wanted in zip(results, expected, strict=True):
        assert [*map(list, result.outputs[0].logprobs)] == [*map(list, wanted.outputs[0].logprobs)]


@pytest.mark.parametrize("count", [1, 5, 20])
def test_the_largest_logits_are_top_ks_even_among_ties(count):
    logits = np.random.default_rng(0).integers(0, 3000, (4, 30_001)).astype(np.float32)
    logits[1], logits[2, 3:] = 1, -np.inf
    for ours, theirs in zip(largest(logits, count), jax.lax.top_k(logits, count), strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_unrolled_patterns_of_layers_give_the_same_output(tmp_path, monkeypatch):
    sizes = {"num_hidden_layers": 7, "sliding_window_pattern": 3, "torch_dtype": "float32"}
    (tmp_path / "config.json").write_text(json.dumps(families.config_of("gemma 3") | sizes))
    options = {"load_format": "dummy", "skip_tokenizer_init": True, "cpu_offload_gb": 1e-9}
    prompts, params = random_prompts(30, vocab_size=100), greedy(3, prompt_logprobs=0)
    with small_llm(tmp_path, **options) as nested:
        expected = generate(nested, prompts, params)
    use_a_gpus_loops_and_sampler(monkeypatch)
    with small_llm(tmp_path, **options) as unrolled:
        assert_same_outputs(generate(unrolled, prompts, params), expected)


def test_16_bit_all_reduces_lose_no_more_than_the_type_does(llm, tiny_model, monkeypatch):
    def error():
        with small_llm(tiny_model, dtype="bfloat16", tensor_parallel_size=2) as sharded:
            [result] = generate(sharded, prompts, params)
        return np.sqrt(np.mean((prompt_logprobs_of(result) - prompt_logprobs_of(exact)) ** 2))

    prompts, params = random_prompts(200), greedy(1, prompt_logprobs=0)
    [exact] = generate(llm, prompts, params)
    in_32_bits = error()
    override_the_context(monkeypatch, all_reduce=AllReduce("bfloat16"))
    assert in_32_bits != error() < 1.5 * in_32_bits


@pytest.mark.parametrize("option", ["attention_backend", "matmul_backend"])
def test_a_program_that_the_compiler_refuses_falls_back(tiny_model, monkeypatch, caplog, option):
    prompts, params = random_prompts(20), greedy(3, logprobs=0)
    options = {"quantization": "int8", "skip_tokenizer_init": True}
    with small_llm(tiny_model, **options) as usual:
        expected = generate(usual, prompts, params)

    def refuse(*arguments, **settings):
        raise RuntimeError("Mosaic failed\nat length")

    notice.cache_clear()
    monkeypatch.setattr(pl, "pallas_call", refuse)
    named = small_llm(tiny_model, **options, **{option: "tpu_interpret"})
    with named, pytest.raises(RuntimeError, match="Mosaic failed"):
        named.warmup()

    settle = kernels._settle
    monkeypatch.setattr(
        kernels,
        "_settle",
        lambda name, asked, *rest: settle(
            name, "tpu_interpret" if name == option else asked, *rest
        ),
    )
    with small_llm(tiny_model, **options) as llm:
        assert_same_outputs(generate(llm, prompts, params), expected)
    assert f"slower XLA path for {option.removesuffix('_backend')}, because" in caplog.text
    assert "did not compile with the tuned kernel: Mosaic failed" in caplog.text
