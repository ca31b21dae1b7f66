"""The families with blocks of their own, with each feature that a Llama has."""

import numpy as np
import pytest

import jax_engine
from jax_engine.platforms.hardware import Hardware
from tests.support import oracle
from tests.support.compiling import resolve
from tests.support.configs import DEEPSEEK_V3, GPT_OSS_120B, QWEN35_27B, QWEN35_35B_A3B
from tests.support.families import config_of, random_network
from tests.support.helpers import assert_same_weights, generate, greedy, random_prompts
from tests.support.internals import engine_config_of
from tests.support.quantized import layer_matrices, logits_llm
from tests.support.tiny_models import edit_tensors

pytestmark = pytest.mark.oracle

CASES = ["qwen3.5 moe", "gpt-oss", "deepseek-v3"]
PROMPTS = random_prompts(20, 9, 3, vocab_size=100)
POISON = 101
ONE_BUCKET = {"max_num_seqs": 8, "max_num_batched_tokens": 8}


@pytest.mark.parametrize("case", CASES)
def test_expert_parallelism_offload_new_weights_and_a_nan_beside_others(tmp_path, case):
    def poison(tensors):
        tensors["model.embed_tokens.weight"][POISON] = np.nan

    network = random_network(config_of(case))
    network.save_pretrained(tmp_path)
    edit_tensors(tmp_path, poison)
    options = {"tensor_parallel_size": 3, "enable_expert_parallel": True, "cpu_offload_gb": 1}
    with logits_llm(tmp_path, **ONE_BUCKET, **options) as llm:
        prompts = [PROMPTS[2], {"prompt_token_ids": [5, POISON, 6]}, *PROMPTS[:2]]
        first, failed, *others = generate(llm, prompts, greedy(4, logprobs=-1))
        assert failed.outputs[0].finish_reason == "error"
        assert max(oracle.largest_error(network, each) for each in (first, *others)) < 1e-4

        for values in network.state_dict().values():
            values *= 0.8
        llm.sleep(level=2)
        llm.update_weights(network)
        llm.wake_up()
        [result] = generate(llm, PROMPTS[0], greedy(4, logprobs=-1))
        assert oracle.largest_error(network, result) < 1e-4


@pytest.mark.parametrize("case", CASES)
def test_quantized_weights_and_pages_and_conversion(tmp_path, case):
    source = tmp_path / "source"
    network = random_network(config_of(case) | {"num_experts_per_tok": 6})  # No choice can flip.
    network.save_pretrained(source)
    options = {"quantization": "int8"}
    converted = jax_engine.convert(source, tmp_path / "out", skip_tokenizer_init=True, **options)
    options |= {"tensor_parallel_size": 2, "kv_cache_dtype": "int8", **ONE_BUCKET}
    with logits_llm(source, **options) as llm, logits_llm(converted, **options) as restored:
        assert_same_weights(restored, llm)
        [result] = generate(llm, PROMPTS[2], greedy(2, logprobs=-1))
        matrices = layer_matrices(engine_config_of(llm).model)
    assert 1e-4 < oracle.largest_error(network, result) < 0.15
    dense = {x.names[0].split(".", 4)[-1] for x in matrices if x.kernel.quantization is None}
    assert (
        dense
        == {
            "qwen3.5 moe": {"gate", "shared_expert_gate", "in_proj_b"},
            "gpt-oss": {"router"},
            "deepseek-v3": {"gate", "kv_b_proj.keys.0", "kv_b_proj.values.0"},
        }[case]
    )


def test_a_quantized_kv_b_proj_is_absorbed_and_a_prediction_layer_is_left_out(tmp_path):
    """As DeepSeek publishes its weights: FP8 in blocks, with a last layer that drafts."""
    import torch
    from safetensors.torch import load_file, save_file

    network = random_network(config_of("deepseek-v3"))
    network.config.quantization_config = {"quant_method": "fp8", "weight_block_size": [16, 8]}
    network.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["model.layers.3.eh_proj.weight"] = torch.zeros(48, 96)
    for name, weight in network.state_dict().items():
        if name.endswith("kv_b_proj.weight"):
            scales = 0.01 + 0.01 * torch.rand(7, 3)
            each = scales.repeat_interleave(16, 0).repeat_interleave(8, 1)[: len(weight)]
            codes = (weight / each).to(torch.float8_e4m3fn)
            tensors |= {name: codes, f"{name}_scale_inv": scales}
            weight.copy_(codes.float() * each)
    save_file(tensors, tmp_path / "model.safetensors")
    with logits_llm(tmp_path, **ONE_BUCKET) as llm:
        [result] = generate(llm, PROMPTS[1], greedy(1, logprobs=-1))
    assert oracle.largest_error(network, result) < 1e-4


@pytest.mark.parametrize(
    ("config", "billions"),
    [(QWEN35_27B, 27), (QWEN35_35B_A3B, 35), (GPT_OSS_120B, 116.8), (DEEPSEEK_V3, 671)],
    ids=lambda value: value["model_type"] if isinstance(value, dict) else "",
)
def test_the_plans_weights_are_the_published_parameters(config, billions):
    dense = config | {"quantization_config": None, "dtype": "bfloat16"}
    hardware = Hardware(platform="tpu", name="TPU v6 lite", devices=1, memory_bytes=2**41)
    parameters = resolve(dense, hardware).memory.weight_bytes / 2
    print(f"\n{config['model_type']}: {parameters / 1e9:.2f} billion parameters")
    assert parameters == pytest.approx(billions * 1e9, rel=0.01)


@pytest.mark.parametrize(("platform", "numbers"), [("cpu", 576), ("gpu", 576), ("tpu", 640)])
def test_deepseeks_cache_holds_only_the_latent(platform, numbers):
    card = {"generation": "9.0", "cores": 132} if platform == "gpu" else {}
    hardware = Hardware(platform=platform, name="", devices=1, memory_bytes=2**41, **card)
    config = resolve(DEEPSEEK_V3 | {"num_hidden_layers": 2}, hardware)
    assert config.context.attention.name != "xla"
    assert config.cache.page_bytes == (2 * config.cache.page_size * numbers * 2,)
