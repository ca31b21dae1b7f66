"""Quantized checkpoints, against their makers' own dequantization; and quantizing while loading."""

import json
import re

import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

from jax_engine import LLM, ModelError, convert
from jax_engine.loaders.containers.arrays import open_arrays
from jax_engine.loaders.containers.tensors import Tensors
from jax_engine.loaders.matrices import ModuleTensors
from jax_engine.loaders.placement import blocks
from jax_engine.loaders.quantization import read_scheme
from jax_engine.models_flax.registry import read_spec
from jax_engine.pallas_kernels.cpu import library
from jax_engine.pallas_kernels.matmul import reference
from tests.support.compiling import compiler_for
from tests.support.configs import LLAMA_8B
from tests.support.helpers import assert_same_weights, first_output, greedy, random_prompts, refused
from tests.support.internals import engine_config_of
from tests.support.quantized import (
    FOLDER,
    assert_matches_its_makers,
    copy_of,
    expected_of,
    logits_llm,
    logits_of,
)
from tests.support.tiny_models import CONFIG, edit_tensors, write_model

DOWN = "model.layers.0.mlp.down_proj"


def edit_settings(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= changes
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    "name", ["awq-fused-projections", "ct-w8a8", "gptq-experts-desc-act", "ct-marlin-24-4bit"]
)
def test_shares_that_are_uneven_or_cut_through_groups(name, monkeypatch):
    monkeypatch.setattr(blocks, "PIECE_WEIGHTS", 1)
    assert_matches_its_makers(name, tensor_parallel_size=3)


@pytest.mark.parametrize(("name", "devices"), [("gptq-experts-desc-act", 2), ("awq-experts", 4)])
def test_whole_experts_on_each_device(name, devices):
    ids, expected = expected_of(name)
    options = {"tensor_parallel_size": devices, "cpu_offload_gb": 1e-6}
    with logits_llm(FOLDER / name, enable_expert_parallel=True, **options) as llm:
        np.testing.assert_allclose(logits_of(llm, ids), expected, atol=1e-4, rtol=0)
        experts = jax.tree.leaves(engine_config_of(llm).model.stacks[0].layer.mlp.experts)
        assert {param.stack_size for param in experts} == {4 // devices}
    with refused("cannot deal 4 experts evenly to 3 devices"):
        logits_llm(FOLDER / name, enable_expert_parallel=True, tensor_parallel_size=3)
    with refused("needs a mixture of experts"):
        logits_llm(FOLDER / "awq", enable_expert_parallel=True)


@pytest.mark.parametrize("name", ["gptq-experts-desc-act", "bnb-nf4-double"])
def test_without_the_cpu_library(name, monkeypatch):
    monkeypatch.setattr(library, "instruction_sets", tuple)
    assert assert_matches_its_makers(name, tensor_parallel_size=2).info.matmul_kernel == "xla"


@pytest.mark.parametrize(
    "name", ["gptq-dynamic", "ct-mixed", "awq-experts", "bnb-int8", "torchao-int4"]
)
def test_the_config_alone_foretells_the_layouts(name):
    with (
        logits_llm(FOLDER / name) as stored,
        logits_llm(FOLDER / name, load_format="dummy") as dummy,
    ):
        assert dummy.memory_plan == stored.memory_plan
        assert np.isfinite(logits_of(dummy, [3, 4])).all()


@pytest.mark.parametrize(
    ("name", "file", "renames"),
    [
        ("gptq-4bit", "quantize_config.json", {}),
        ("awq", "quant_config.json", {"bits": "w_bit", "group_size": "q_group_size"}),
    ],
)
def test_settings_in_the_quantizers_own_file(tmp_path, name, file, renames):
    folder = copy_of(name, tmp_path)
    config = json.loads((folder / "config.json").read_text())
    settings = config.pop("quantization_config")
    method = settings.pop("quant_method")
    (folder / file).write_text(json.dumps({renames.get(k, k): v for k, v in settings.items()}))
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors").rename(folder / "model-4bit-32g.safetensors")
    assert_matches_its_makers(name, folder, quantization=method)


@pytest.mark.parametrize("name", ["ct-fp8-channel", "ct-fp8-tensor-kv"])
def test_fp8_scales_for_each_channel_or_tensor(tmp_path, name):
    # These tensors are named alike under both methods.
    settings = {"quantization_config": {"quant_method": "fp8", "activation_scheme": "static"}}
    assert_matches_its_makers(name, hf_overrides=settings, quantization="fp8")


def test_the_version_1_fixture_has_a_zero_point_that_borrows():
    from safetensors.numpy import load_file

    zeros = load_file(FOLDER / "gptq-4bit-v2/model.safetensors")[f"{DOWN}.qzeros"]
    assert ((zeros[..., None] >> np.arange(0, 28, 4)) & 15 == 0).any()


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("gptq-4bit", {"bits": 5}, "bits 5 .* these are: 2, 3, 4, 8"),
        ("gptq-4bit", {"bits": 8}, r"qweight has shape \[8, 64\].*\[16, 64\]"),
        ("gptq-4bit", {"group_size": 20}, "groups of 20 .* multiple of 8"),
        ("gptq-4bit", {"checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        ("gptq-4bit", {"dynamic": {"(": {}}}, r"pattern '\(' .* is invalid"),
        ("gptq-4bit-asymmetric-desc-act", {"desc_act": False}, "g_idx of .* desc_act"),
        ("awq", {"version": "GEMV"}, "version 'gemv'"),
        ("awq", {"quant_method": "fp8"}, "lacks tensor .* and has .*qweight"),
        ("ct-w4a16", {"transform_config": {"rotate": 1}}, "transform_config"),
        ("ct-w4a16", {"sparsity_config": {"format": "sparse-bitmask"}}, "'sparse-bitmask'"),
        ("bnb-fp4", {"bnb_4bit_quant_type": "nf4"}, "lacks tensor .*bitsandbytes__nf4"),
        ("torchao-int8", {"quant_type": "uintx_weight_only"}, "'uintx_weight_only'"),
    ],
    ids=str,
)
def test_settings_that_cannot_be_honoured(tmp_path, name, changes, cause):
    with refused(cause, ModelError):
        logits_llm(edit_settings(copy_of(name, tmp_path), **changes))


@pytest.mark.parametrize("part", ["qweight", "qzeros", "scales", "g_idx"])
def test_a_missing_part_of_a_quantized_module(tmp_path, part):
    folder = copy_of("gptq-4bit-asymmetric-desc-act", tmp_path)
    with refused(f"lacks tensor {DOWN}.{part if part != 'qweight' else 'weight'}", ModelError):
        logits_llm(edit_tensors(folder, lambda tensors: tensors.pop(f"{DOWN}.{part}")))


def test_the_option_must_match_the_checkpoint(tiny_model):
    logits_llm(FOLDER / "awq", quantization="awq_marlin").close()
    for asked in ("gptq", "int4"):
        with refused(f"quantization='{asked}' does not match the checkpoint, which is 'awq'"):
            logits_llm(FOLDER / "awq", quantization=asked)
    with refused("quantization='awq' needs a checkpoint in that format.*int8, int4, fp8"):
        LLM(tiny_model, quantization="awq")


def rounded(weights, method):
    """What docs/models.md says that each method does."""
    if method != "int4":
        step = abs(weights).max(axis=1, keepdims=True) / (127 if method == "int8" else 448)
        codes = weights / step
        return step * (codes.round() if method == "int8" else codes.astype(ml_dtypes.float8_e4m3fn))
    groups = []
    for group in np.split(weights, range(64, weights.shape[1], 64), axis=1):
        low, high = group.min(1, keepdims=True, initial=0), group.max(1, keepdims=True, initial=0)
        step = (high - low) / 15
        zero = (-low / step).round()
        groups.append(step * (((group / step).round() + zero).clip(0, 15) - zero))
    return np.concatenate(groups, axis=1)


@pytest.mark.parametrize(("method", "devices"), [("int8", 2), ("int4", 1), ("int4", 4), ("fp8", 1)])
def test_quantizing_while_loading_rounds_each_projection(tmp_path, method, devices):
    def edit(tensors):
        tensors.update({k: rounded(v, method) for k, v in tensors.items() if "_proj" in k})

    ids = random_prompts(20)[0]["prompt_token_ids"]
    with logits_llm(
        write_model(tmp_path), quantization=method, tensor_parallel_size=devices
    ) as llm:
        logits = logits_of(llm, ids)
    with logits_llm(edit_tensors(tmp_path, edit)) as dense:
        np.testing.assert_allclose(logits, logits_of(dense, ids), atol=1e-4, rtol=0)


@pytest.mark.parametrize("is_tied", [False, True])
def test_int8_full_rounds_the_head_and_not_the_embedding(tmp_path, is_tied):
    def edit(tensors):
        tensors.setdefault("lm_head.weight", tensors["model.embed_tokens.weight"])
        tensors.update(
            {k: rounded(v, "int8") for k, v in tensors.items() if re.search("_proj|lm_", k)}
        )

    ids, folder = random_prompts(20)[0]["prompt_token_ids"], tmp_path / "model"
    with logits_llm(
        write_model(folder, tie_word_embeddings=is_tied), quantization="int8_full"
    ) as llm:
        logits = logits_of(llm, ids)
    with logits_llm(edit_tensors(folder, edit)) as dense:
        np.testing.assert_allclose(logits, logits_of(dense, ids), atol=1e-4, rtol=0)


def test_int4_mixed_is_the_same_when_sharded_planned_converted_and_updated(tmp_path):
    folder = write_model(tmp_path / "model", tie_word_embeddings=True, num_hidden_layers=8)
    ids, mixed = random_prompts(20)[0]["prompt_token_ids"], {"quantization": "int4_mixed"}
    llm = logits_llm(folder, **mixed)
    logits, layout = logits_of(llm, ids), engine_config_of(llm).context.layouts
    modules = "0.mlp.down", "1.mlp.down", "1.self_attn.q", "1.self_attn.v", "6.mlp.up", "7.mlp.up"
    assert [layout(f"model.layers.{x}_proj").bits for x in modules] == [8, 4, 4, 8, 4, 8]
    updated = logits_llm(folder, load_format="dummy", **mixed)
    assert updated.memory_plan.weight_bytes == llm.memory_plan.weight_bytes
    updated.update_weights(load_file(folder / "model.safetensors"))
    assert_same_weights(updated, llm)
    assert_same_weights(logits_llm(convert(folder, tmp_path / "converted", **mixed)), llm)
    sharded = logits_llm(folder, tensor_parallel_size=2, **mixed)
    np.testing.assert_allclose(logits_of(sharded, ids), logits, atol=1e-4, rtol=0)


def test_searched_scales_are_closer_than_those_of_the_range():
    weights = np.random.default_rng(0).standard_t(5, (64, 200)).astype(np.float32)
    weights[0], weights[1, :192] = 0, 0.25
    tensors = Tensors(dict(open_arrays({"x.weight": weights})))
    scheme = read_scheme({}, read_spec(CONFIG), "int4_mixed")
    matrix = scheme.open(ModuleTensors(tensors, "x", 64, 200), layout := scheme.layout("x"))
    errors = reference.weights_of(layout, matrix.read(slice(0, 64), slice(0, 200))) - weights
    assert not errors[:2, :192].any()
    assert (errors[2:] ** 2).sum() < 0.9 * ((rounded(weights[2:], "int4") - weights[2:]) ** 2).sum()


def test_a_weight_that_is_not_finite_is_not_quantized_away(tmp_path):
    edit_tensors(write_model(tmp_path), lambda tensors: tensors[f"{DOWN}.weight"].put(5, np.nan))
    with refused(f"{DOWN}.weight has NaN", ModelError):
        LLM(tmp_path, quantization="int8")


def test_bfloat16_stays_close_to_float32():
    ids, expected = expected_of("awq")
    with logits_llm(FOLDER / "awq", dtype="auto") as llm:
        assert llm.info.dtype == "bfloat16"
        error = logits_of(llm, ids) - expected
        assert first_output(llm, {"prompt_token_ids": [5]}, greedy(2)).finish_reason == "length"
    # About ten products lie on a path, and each rounds its operands to 8 significant bits.
    assert np.linalg.norm(error) < 10 * 2.0**-8 * np.linalg.norm(expected)


@pytest.mark.parametrize("kernels", ["cpu", "xla"])
@pytest.mark.parametrize(
    "settings",
    [
        None,
        {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True},
        {"quant_method": "awq", "group_size": 128},
        {"quant_method": "bitsandbytes", "load_in_4bit": True},
    ],
    ids=str,
)
def test_4_bit_projections_take_under_a_third_of_their_bfloat16_bytes(
    settings, kernels, monkeypatch
):
    def layer_bytes(config, **options):
        options |= {"kv_cache_memory_bytes": 2**28, "max_model_len": 128, "tensor_parallel_size": 4}
        model = compiler_for(config, jax.devices(), **options).config.model
        params = jax.tree.leaves([stack.layer for stack in model.stacks])
        return sum(each.device_bytes for each in params if len(each.sources[0].axes) == 2)

    if kernels == "xla":
        monkeypatch.setattr(library, "instruction_sets", tuple)
    config = {**LLAMA_8B, "num_hidden_layers": 2}
    small = layer_bytes(
        config | {"quantization_config": settings}, quantization=None if settings else "int4"
    )
    print(f"\n{small / layer_bytes(config):.4f}")
    assert small <= 0.32 * layer_bytes(config)
