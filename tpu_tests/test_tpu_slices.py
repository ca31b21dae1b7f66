"""Whole steps for slices of several hosts, and what their programs send between chips."""

import math
import re

import pytest

from jax_engine.device.programs import Program
from tests.support.compiling import LLAMA_70B, QWEN_30B_A3B, blueprint_for, devices_of

pytestmark = pytest.mark.tpu_compiler

TOKENS = 64
KINDS = "all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute"
COLLECTIVE = re.compile(rf"^.* = \(?\w+\[([\d,]*)\].*? ({KINDS})(?:-start)?\(.*$", re.MULTILINE)


def collectives(programs, program):
    """The kind of each, its elements, and whether it is in the loop over layers."""
    return [
        (match[2], math.prod(map(int, re.findall(r"\d+", match[1]))), "/while/" in match[0])
        for match in COLLECTIVE.finditer(programs.lower(program).compile().as_text())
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
def test_only_activations_and_logits_cross_between_chips(config, topology, options):
    devices = devices_of(topology)
    blueprint = blueprint_for(
        config, devices, tensor_parallel_size=len(devices), max_model_len=8192, **options
    )
    programs, activations = blueprint.programs, TOKENS * config["hidden_size"]
    assert blueprint.parts.attention.name == "tpu"
    whole_bytes = 2 * {8192: 70.6e9, 2048: 30.5e9}[config["hidden_size"]]
    assert blueprint.memory.weight_bytes < 1.05 * whole_bytes / len(devices)

    # Once for the embedding; and in a layer, once after attention and once after the MLP.
    assert sorted(collectives(programs, Program("trunk", TOKENS))) == [
        ("all-reduce", activations, is_in_a_layer) for is_in_a_layer in (False, True, True)
    ]
    if not options:  # Experts do not change the head.
        [(kind, elements, _)] = collectives(programs, Program("sample", 16))
        assert (kind, elements) == ("all-gather", 16 * config["vocab_size"])
