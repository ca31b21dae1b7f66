"""The memory plan and host offload, against the real TPU compiler. `pytest -s` prints the sizes."""

import json
import re

import jax
import pytest

import jax_engine
from jax_engine import OutOfMemoryError
from jax_engine.models_flax.params.specs import MatrixSpec
from jax_engine.platforms.chips import GIB, TPUS, chip_of
from jax_engine.tools.plan.topologies import described_devices
from tests.support.compiling import assert_nothing_big_is_copied
from tests.support.configs import LLAMA_8B, LLAMA_70B, QWEN_32B_AWQ
from tests.support.helpers import refused

pytestmark = [pytest.mark.deviceless, pytest.mark.newest_only]
MIB = 2**20


def assert_the_plan_holds(plan, compiled):
    print(f"\ntemporaries: planned {plan.temporary_bytes / MIB:.0f} MiB, ", end="")
    print(f"compiled {compiled.temporary_bytes / MIB:.0f}; in all: ", end="")
    print(f"planned {plan.total_bytes / GIB:.2f} GiB, compiled {compiled.total_bytes / GIB:.2f}")
    assert compiled.refusal is None
    spare = plan.temporary_bytes - compiled.temporary_bytes
    assert 0 <= spare <= max(0.25 * compiled.temporary_bytes, 64 * MIB)
    assert compiled.total_bytes <= plan.total_bytes <= 1.05 * compiled.total_bytes


@pytest.mark.tpu_compiler
def test_the_plan_of_8b_on_one_v6e_chip_through_the_public_call(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    report = jax_engine.plan(tmp_path, "v6e-1", compile=True)
    assert report.fits
    assert "The TPU compiler's account" in str(report)
    assert_the_plan_holds(report.memory, report.compiled)


@pytest.mark.parametrize(
    ("config", "topology", "devices"),
    [(LLAMA_8B, "v6e:2x2", 1), (LLAMA_70B, "v6e:2x4", 8), (QWEN_32B_AWQ, "v5e:2x2", 4)],
    ids=["8B", "70B", "32B"],
)
def test_the_plan_of_a_large_model(tpu, config, topology, devices):
    chips = tpu(topology)
    resolved = chips.resolve(config, tensor_parallel_size=devices)
    assert resolved.context.attention.name == "tpu"
    if compiled := chips.analyze(resolved):
        assert_the_plan_holds(resolved.memory, compiled)


def test_8b_is_refused_for_one_v5e_chip(tpu):
    cause = (
        r"weights \(14.96 GiB\).*14.17 GiB.*15.75 GiB in all.*quantization='int8'.*cpu_offload_gb=3"
    )
    with refused(cause, OutOfMemoryError):
        tpu("v5e:2x2").resolve(LLAMA_8B)


@pytest.mark.parametrize("options", [{"cpu_offload_gb": 6}, {"quantization": "int4"}], ids=str)
def test_8b_builds_for_one_v5e_chip(tpu, options):
    chips = tpu("v5e:2x2")
    resolved = chips.resolve(LLAMA_8B, **options)
    plan, (text, compiled) = resolved.memory, chips.build(resolved, "forward", 2048)
    assert ("pinned_host" in text) == bool(plan.offloaded_bytes)
    if not compiled:
        return
    memory = compiled.memory_analysis()
    assert memory.host_argument_size_in_bytes == pytest.approx(plan.offloaded_bytes, rel=1e-4)
    assert memory.argument_size_in_bytes + memory.temp_size_in_bytes <= plan.total_bytes
    if plan.offloaded_bytes:
        assert 6 * GIB <= plan.offloaded_bytes < 6.5 * GIB
        # The schedule: a layer's MLP weights cross the link while its attention runs.
        [body] = [
            part
            for part in compiled.as_text().split("\n\n")
            if "dynamic-slice-start" in part and "%ragged_paged_attention" in part
        ]
        start = re.search(r"%dynamic-slice-start\S* = \(\(bf16\[\d+,28672,", body).start()
        done = re.search(r"%dynamic-slice-done\S* = bf16\[1,28672,", body).start()
        assert start < body.index("%ragged_paged_attention") < done


def test_every_weight_layout_is_held_on_the_host(tpu):
    # A converted checkpoint can give each projection a layout of its own.
    layouts = {
        "self_attn.q_proj": {"codes": "int2", "group_size": 64, "zeros": "point"},
        "self_attn.k_proj": {"codes": "nf4", "group_size": 64, "zeros": "none"},
        "self_attn.o_proj": {
            "codes": "int4",
            "group_size": 128,
            "zeros": "point",
            "sorted_inputs": True,
        },
        "mlp.experts.{}.gate_proj": {"codes": "int4", "group_size": 32, "zeros": "offset"},
        "mlp.experts.{}.up_proj": {"codes": "fp8", "group_size": 128, "zeros": "none"},
        "mlp.experts.{}.down_proj": {"codes": "int8", "zeros": "none"},
    }
    entries = [
        {
            **layout,
            "modules": [f"model.layers.{i}.{name.format(e)}" for i in range(4) for e in range(8)],
        }
        for name, layout in layouts.items()
    ]
    config = {
        **LLAMA_8B,
        **{"architectures": ["Qwen3MoeForCausalLM"], "num_hidden_layers": 4, "hidden_size": 1024},
        **{"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 1024},
        "quantization_config": {
            "quant_method": "jax_engine",
            "source_method": "gptq",
            "layouts": entries,
        },
    }
    options = {"cpu_offload_gb": 1, "tensor_parallel_size": 2, "kv_cache_dtype": "fp8"}
    chips = tpu("v6e:2x2")
    resolved = chips.resolve(config, **options)
    offloaded = [each for each in jax.tree.leaves(resolved.model) if each.on_host]
    kinds = {each.kernel.quantization for each in offloaded if isinstance(each, MatrixSpec)}
    assert len(kinds) == len(layouts) + 1
    if compiled := chips.build(resolved, "forward", 32).compiled:
        memory, planned = compiled.memory_analysis(), resolved.memory.offloaded_bytes
        assert memory.host_argument_size_in_bytes == pytest.approx(planned, rel=0.01)
        assert memory.temp_size_in_bytes <= resolved.memory.temporary_bytes


@pytest.mark.parametrize("kv_cache_dtype", ["fp8", "int8"])
def test_an_8_bit_pool_takes_the_planned_bytes_and_is_never_copied(tpu, kv_cache_dtype):
    chips = tpu("v5e:2x2")
    resolved = chips.resolve(LLAMA_8B, kv_cache_dtype=kv_cache_dtype, tensor_parallel_size=4)
    assert resolved.context.attention.name == "tpu"
    if compiled := chips.build(resolved, "forward", 64).compiled:
        assert_nothing_big_is_copied(resolved, compiled)
        held = resolved.memory.total_bytes - resolved.memory.temporary_bytes
        assert compiled.memory_analysis().argument_size_in_bytes <= held


@pytest.mark.tpu_compiler
@pytest.mark.parametrize(
    ("name", "topology"),
    [("v5e", "v5e:2x2"), ("v5p", "v5p:2x2x1"), ("v6e", "v6e:2x2"), ("v7x", "tpu7x:2x2x1")],
)
def test_each_chips_memory_is_what_the_compiler_allows(name, topology):
    device = described_devices(topology)[0]
    assert chip_of(device.device_kind) == TPUS[name]
    sharding = jax.NamedSharding(jax.sharding.Mesh([device], "x"), jax.P())
    too_big = jax.ShapeDtypeStruct((2**15, 2**10, 2**10), "float32", sharding=sharding)
    with pytest.raises(jax.errors.JaxRuntimeError, match=f"{TPUS[name].memory_gib}G"):
        jax.jit(lambda x: x + 1).lower(too_big).compile()
