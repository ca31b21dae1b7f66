"""Whole steps for slices of several hosts, and what their programs send between chips."""

import math
import re

import pytest

from tests.support.configs import LLAMA_70B, QWEN_30B_A3B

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
