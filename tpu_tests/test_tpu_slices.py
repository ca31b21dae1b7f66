"""Whole steps for slices of several hosts, and what their programs send between chips."""

import math
import re

import pytest

from tests.support.configs import (
    ADAPTERS,
    DEEPSEEK_V3,
    DRAFTING,
    GPT_OSS_120B,
    LLAMA_70B,
    QWEN3_8B,
    QWEN35_27B,
    QWEN35_35B_A3B,
    QWEN_30B_A3B,
    VISION,
)

pytestmark = [pytest.mark.deviceless, pytest.mark.newest_only]

TOKENS = 64
KINDS = "all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute"
COLLECTIVE = re.compile(rf"^.* = \(?\w+\[([\d,]*)\].*? ({KINDS})(?:-start)?\(.*$", re.MULTILINE)


def collectives(compiled):
    """The kind of each, its elements, and whether it is in the loop over layers."""
    return [
        (match[2], math.prod(map(int, re.findall(r"\d+", match[1]))), "/while/" in match[0])
        for match in COLLECTIVE.finditer(compiled.as_text())
    ]


@pytest.mark.parametrize(
    ("config", "topology", "options"),
    [
        (LLAMA_70B, "v5e:4x4", {}),
        (LLAMA_70B, "v6e:4x4", {}),
        (QWEN_30B_A3B, "v6e:2x2", {}),
        (QWEN_30B_A3B, "v6e:2x2", {"enable_expert_parallel": True}),
    ],
    ids=["70B on v5e-16", "70B on v6e-16", "30B-A3B on v6e-4", "30B-A3B with whole experts"],
)
def test_only_activations_and_logits_cross_between_chips(tpu, config, topology, options):
    chips, hidden = tpu(topology), config["hidden_size"]
    resolved = chips.resolve(config, tensor_parallel_size=chips.size, max_model_len=8192, **options)
    assert resolved.context.attention.name == "tpu"
    whole_bytes = 2 * {8192: 70.6e9, 2048: 30.5e9}[hidden]
    assert resolved.memory.weight_bytes < 1.05 * whole_bytes / chips.size

    # Once for the embedding; and in a layer, once after attention and once after the MLP.
    text, compiled = chips.build(resolved, "forward", TOKENS)
    reduced = re.findall(r"stablehlo\.all_reduce.*?-> tensor<(\w+)>", text, re.DOTALL)
    assert reduced == [f"{TOKENS}x{hidden}xbf16"] * 3
    if compiled:
        assert sorted(collectives(compiled)) == [
            ("all-reduce", TOKENS * hidden, is_in_a_layer) for is_in_a_layer in (False, True, True)
        ]
    # Experts do not change the head.
    if not options and (compiled := chips.build(resolved, "sample", 16).compiled):
        [(kind, elements, _)] = collectives(compiled)
        assert (kind, elements) == ("all-gather", 16 * config["vocab_size"])


@pytest.mark.parametrize(
    ("config", "topology", "layer_bodies"),
    [
        (QWEN35_27B, "v6e:2x2", 2),
        (QWEN35_35B_A3B, "v5e:2x4", 2),
        (GPT_OSS_120B, "v6e:2x2", 1),
        (DEEPSEEK_V3, "v6e:4x8", 2),
    ],
    ids=lambda value: value["model_type"] if isinstance(value, dict) else None,
)
def test_other_mixers_build_with_two_all_reduces_a_layer(tpu, config, topology, layer_bodies):
    chips = tpu(topology)
    options = {"enable_expert_parallel": config is DEEPSEEK_V3, "max_model_len": 8192}
    resolved = chips.resolve(config, tensor_parallel_size=chips.size, **options)
    chips.was_compiled = False
    text, compiled = chips.build(resolved, "forward", TOKENS)
    assert "ragged_paged_attention" in text
    reduced = re.findall(r"stablehlo\.all_reduce.*?-> tensor<(\w+)>", text, re.DOTALL)
    assert reduced == [f"{TOKENS}x{config['hidden_size']}xbf16"] * (1 + 2 * layer_bodies)
    if compiled:
        memory = compiled.memory_analysis()
        assert memory.temp_size_in_bytes <= resolved.memory.temporary_bytes
        assert memory.alias_size_in_bytes >= resolved.memory.kv_pool_bytes


@pytest.mark.parametrize("method", DRAFTING)
def test_every_program_of_a_drafter_and_of_adapters_builds(tpu, method):
    chips, (config, options) = tpu("v6e:2x2"), DRAFTING[method]
    options = {"tensor_parallel_size": 4, "max_model_len": 8192, **options}
    resolved = chips.resolve(config, **options, **ADAPTERS if method == "eagle3" else {})
    chips.was_compiled = False
    assert {"draft_extend", "draft_sample", "draft_forward"} < resolved.programs.by_name.keys()
    if account := chips.analyze(resolved):
        assert account.temporary_bytes <= resolved.memory.temporary_bytes


@pytest.mark.parametrize("model", VISION)
def test_towers_and_steps_with_images_build(tpu, model):
    chips = tpu("v6e:2x2")
    resolved = chips.resolve(VISION[model], tensor_parallel_size=4, max_model_len=8192)
    chips.was_compiled = False
    for program in (resolved.programs.images.encode, resolved.programs.images.forward):
        _, compiled = chips.build(resolved, program.name, program.buckets[-1])
        if compiled:
            assert compiled.memory_analysis().temp_size_in_bytes <= resolved.memory.temporary_bytes


def test_a_batch_invariant_engine_has_one_size_of_step_and_no_all_reduce(tpu):
    chips, options = tpu("v6e:2x2"), {"batch_invariant": True, "hidden_state_layers": [7]}
    resolved = chips.resolve(QWEN3_8B, tensor_parallel_size=4, max_model_len=8192, **options)
    chips.was_compiled = False
    for name in ("forward", "sample", "score", "readout"):
        assert resolved.programs.by_name[name].buckets == (256,)
        lowered, _ = chips.build(resolved, name, 256)
        assert "all_reduce" not in lowered


def collectives_over(axis, lowered_text):
    return re.findall(rf'stablehlo\.(\w+)".*replica_groups = .*name = "{axis}"', lowered_text)


@pytest.mark.parametrize(
    ("config", "topology", "replicas"),
    [(QWEN3_8B, "v6e:2x4", 8), (LLAMA_70B, "v6e:4x4", 2), (DEEPSEEK_V3, "v6e:4x8", 32)],
    ids=["8 of Qwen3-8B", "2 of 70B", "32 of DeepSeek-V3"],
)
def test_only_spread_experts_send_anything_between_replicas(tpu, config, topology, replicas):
    chips, spreads = tpu(topology), config is DEEPSEEK_V3
    options = {"data_parallel_size": replicas, "tensor_parallel_size": chips.size // replicas}
    if spreads:  # Every replica has all the other weights, so it takes twice the chips.
        chips = tpu("v6e:8x8")
        options |= {"tensor_parallel_size": 2, "max_num_batched_tokens": 256}
    resolved = chips.resolve(
        config,
        max_model_len=8192,
        enable_expert_parallel=spreads,
        kv_offloading_size=256,
        **options,
    )
    chips.was_compiled = False
    text, compiled = chips.build(resolved, "forward", TOKENS)
    *in_layers, of_the_result = collectives_over("data", text)
    assert set(in_layers) == ({"all_gather", "reduce_scatter"} if spreads else set())
    assert of_the_result == "all_gather"
    assert re.search(rf"all_gather.*-> tensor<{replicas * 256}xi32>", text)  # The faults.
    if compiled:
        memory = compiled.memory_analysis()
        assert memory.temp_size_in_bytes <= resolved.memory.temporary_bytes
        assert memory.alias_size_in_bytes >= resolved.memory.kv_pool_bytes
    for name in ("swap_out_0", "swap_in_0"):
        assert "replica_groups" not in chips.build(resolved, name, 8).lowered_text
