"""NVIDIA's compiler, with no card. The tests print the figures of docs/hardware.md."""

import dataclasses
import functools
import json
import re

import jax
import jax.numpy as jnp
import pytest

import jax_engine
from jax_engine.pallas_kernels.attention.gpu import GpuAttention
from jax_engine.pallas_kernels.gpu_generations import Gpu
from jax_engine.pallas_kernels.matmul.gpu import GpuMatmul
from jax_engine.pallas_kernels.matmul.quantization import TABLES
from jax_engine.platforms.chips import GPUS
from tests.support import families
from tests.support.attention_cases import CASES, abstract_inputs
from tests.support.configs import (
    ADAPTERS,
    DEEPSEEK_V3,
    DRAFTING,
    GEMMA_27B,
    GPT_OSS_120B,
    LLAMA_8B,
    LLAMA_8B_GPTQ,
    LLAMA_70B,
    MINILM,
    QWEN3_8B,
    QWEN35_27B,
    QWEN35_35B_A3B,
    QWEN_30B_A3B,
    VISION,
)
from tests.support.cuda_compiler import compile_function, compile_kernel, compile_step
from tests.support.helpers import refused
from tests.support.matmul_cases import LAYOUTS, name_of

pytestmark = [
    pytest.mark.deviceless,
    pytest.mark.cuda_compiler,
    pytest.mark.newest_only,
    pytest.mark.usefixtures("default_compiler"),
]

MIB = 2**20
H100, A100 = "h100", "a100-80gb"
ARCHITECTURES = {H100: "sm_90a", A100: "sm_80", "l4": "sm_89", "b200": "sm_100a"}
OPTIONS = {"max_model_len": 8192, "gpu_memory_utilization": 1.0}
# The config, the options, and the most operations that a layer may take.
MODELS = {
    "bf16": (LLAMA_8B, {}, 18),
    "int8": (LLAMA_8B, {"quantization": "int8"}, 24),
    "fp8": (LLAMA_8B, {"quantization": "fp8"}, 24),
    "gptq": (LLAMA_8B_GPTQ, {}, 24),
    "experts": (QWEN_30B_A3B, {}, 36),
}
# Cases that differ only in their arrays share a kernel. A bias by distance takes the XLA path.
KERNEL_CASES = {
    repr(case.kernel_arguments()): name for name, case in CASES.items() if not case.reach
}


def gpu_of(card):
    return Gpu.of(GPUS[card].generation, GPUS[card].cores)


def assert_built_for(card, compiled, *, may_spill=False):
    assert {each.architecture for each in compiled.kernels} == {ARCHITECTURES[card]}
    assert may_spill or [each for each in compiled.kernels if each.spilled_bytes] == []


def assert_layers_are_straight_code(compiled):
    assert compiled.layer_loops
    for layer in compiled.layer_loops:
        assert not {"while", "conditional"} & {each.opcode for each in layer}


def assert_no_matrix_is_copied(compiled):
    """In a step of 16 tokens, only its own states, in float32, are as large as a matrix."""
    assert compiled.temporary_bytes < 96 * MIB
    entry = compiled.operations(re.search(r"ENTRY %([\w.-]+)", compiled.text)[1])
    operations = (each for layer in compiled.layer_loops or [entry] for each in layer)  # One layer.
    written = (x for x in operations if not re.search("mosaic_gpu|scatter|body=", x.details))
    assert max(x.largest_array for x in written if not x.shape.startswith("f32")) < 2**21


@pytest.mark.parametrize("name", KERNEL_CASES.values())
@pytest.mark.parametrize("card", [H100, A100])
def test_attention_compiles_for_every_case(card, name):
    case = CASES[name]
    kernel = GpuAttention(**case.kernel_arguments(), gpu=gpu_of(card))
    if kernel.blocks.shared_bytes > kernel.gpu.buffer_bytes:  # The engine would not choose it.
        kernel = dataclasses.replace(kernel, dtype=jnp.dtype("bfloat16"))
    compiled = compile_kernel(card, kernel, *abstract_inputs(kernel, case))
    is_common = kernel.dtype.itemsize == 2 and case.head_dim <= 128
    assert_built_for(card, compiled, may_spill=not is_common)


@pytest.mark.parametrize("layout", [None, *LAYOUTS], ids=name_of)
@pytest.mark.parametrize(
    ("dtype", "rows", "matrices"), [("bfloat16", 16, 1), ("float16", 256, 4), ("float32", 16, 4)]
)
@pytest.mark.parametrize("card", [H100, A100])
def test_each_weight_layout_compiles_and_stays_packed(card, dtype, rows, matrices, layout):
    kernel = GpuMatmul(dtype=jnp.dtype(dtype), quantization=layout, gpu=gpu_of(card)).for_experts()
    packed, array = kernel.packed_format(4096, 4096), jax.ShapeDtypeStruct
    stack, x = array((8, *packed.shape), packed.dtype), array((rows, 4096), jnp.float32)
    product = functools.partial(kernel.matmul, outputs=4096)
    compiled = compile_function(card, product, x, stack, array((), "i4"), array((matrices,), "i4"))
    is_codebook = layout is not None and layout.codes in TABLES
    assert_built_for(card, compiled, may_spill=dtype == "float32" or is_codebook)
    assert compiled.temporary_bytes < 2 * 4096 * 4096  # One matrix in 16 bits.


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("card", [H100, A100])
def test_the_counts_of_a_decode_step(card, model):
    config, options, most_operations = MODELS[model]
    compiled, plan = compile_step(card, config, "forward", 16, **OPTIONS, **options)
    [layer] = compiled.layer_loops
    registers = {kernel.name: kernel.registers for kernel in sorted(compiled.kernels)}
    print(f"\n{card}, {model}: {len(layer)} operations, ", end="")
    print(f"{compiled.temporary_bytes / MIB:.1f} MiB of temporaries, registers {registers}")
    assert len(layer) <= most_operations
    assert_layers_are_straight_code(compiled)
    assert_built_for(card, compiled)
    # Nothing as large as a 4-bit matrix is written, except by our kernels and into the pool.
    written = (each for each in layer if not re.search("mosaic_gpu|scatter", each.details))
    assert max(each.largest_array for each in written) < 4096 * 4096 // 8
    assert compiled.temporary_bytes < 40 * MIB  # cuBLAS's workspace takes 32 of them.
    assert compiled.aliased_bytes >= plan.kv_pool_bytes


@pytest.mark.parametrize(
    ("card", "model", "options"),
    [
        (H100, "gptq", {"kv_cache_dtype": "int8"}),
        (H100, "experts", {"quantization": "int4", "kv_cache_dtype": "fp8"}),
        (A100, "bf16", {"dtype": "float16"}),
        (A100, "experts", {}),
        ("l4", "fp8", {"kv_cache_dtype": "fp8"}),
        ("b200", "gptq", {}),
    ],
    ids=str,
)
def test_the_largest_forward_pass_fits_its_plan(card, model, options):
    config, own, _ = MODELS[model]
    compiled, plan = compile_step(card, config, "forward", 2048, **OPTIONS, **own, **options)
    assert_layers_are_straight_code(compiled)
    assert_built_for(card, compiled)
    assert compiled.temporary_bytes <= plan.temporary_bytes
    assert compiled.aliased_bytes >= plan.kv_pool_bytes


@pytest.mark.parametrize("case", ["gemma 3", "gemma 4, experts", "gpt-2", "encoder"])
def test_other_families_compile(case):
    config = MINILM if case == "encoder" else families.config_of(case)
    compiled, _ = compile_step(H100, config, "forward", 32, dtype="bfloat16")
    assert_built_for(H100, compiled)
    assert " conditional(" not in compiled.text


def test_a_step_with_sliding_pages_fits_its_plan_and_copies_no_cache():
    compiled, plan = compile_step(H100, GEMMA_27B, "forward", 64, max_model_len=32_768)
    assert_built_for(H100, compiled)
    assert plan.full_length_requests > 1  # With whole contexts, not even two would fit.
    assert compiled.temporary_bytes < 64 * MIB
    assert compiled.aliased_bytes >= plan.kv_pool_bytes


@pytest.mark.parametrize(
    ("card", "config", "devices", "tokens"),
    [
        (H100, QWEN35_27B, 1, 2048),
        (H100, QWEN35_35B_A3B, 1, 16),
        (H100, GPT_OSS_120B, 1, 16),
        (H100, DEEPSEEK_V3, 16, 16),
    ],
    ids=lambda value: value["model_type"] if isinstance(value, dict) else None,
)
def test_a_step_copies_no_weight_cache_or_state(card, config, devices, tokens):
    options = {"tensor_parallel_size": devices, **OPTIONS}
    compiled, plan = compile_step(card, config, "forward", tokens, **options)
    print(f"\n{config['model_type']}: {compiled.temporary_bytes / MIB:.0f} MiB of temporaries")
    assert_built_for(card, compiled)
    assert compiled.temporary_bytes <= plan.temporary_bytes
    assert compiled.aliased_bytes >= plan.kv_pool_bytes
    if tokens == 16:
        assert_no_matrix_is_copied(compiled)


@pytest.mark.parametrize(
    ("config", "replicas", "devices", "expected"),
    [
        (QWEN3_8B, 8, 1, set()),
        (LLAMA_70B, 2, 8, {"all-reduce"}),
        (DEEPSEEK_V3, 16, 1, {"all-gather", "reduce-scatter"}),
    ],
    ids=["8 of Qwen3-8B", "2 of 70B", "16 of DeepSeek-V3"],
)
def test_replicas_step_in_place(config, replicas, devices, expected):
    options = {"data_parallel_size": replicas, "tensor_parallel_size": devices, **OPTIONS}
    options["enable_expert_parallel"] = config is DEEPSEEK_V3
    compiled, plan = compile_step(H100, config, "forward", 16, **options)
    print(f"\n{replicas} replicas: {compiled.temporary_bytes / MIB:.0f} MiB of temporaries")
    assert_built_for(H100, compiled)
    assert compiled.temporary_bytes < 128 * MIB
    assert compiled.aliased_bytes >= plan.kv_pool_bytes
    opcodes = (x.opcode.removesuffix("-start") for layer in compiled.layer_loops for x in layer)
    assert compiled.layer_loops
    assert {*re.findall(r"all-\w+|reduce-scatter|collective", " ".join(opcodes))} == expected


@pytest.mark.parametrize("program", ["swap_out_0", "swap_in_0"])
def test_the_host_tier_copies_only_its_pages(program):
    compiled, plan = compile_step(H100, LLAMA_8B, program, 8, kv_offloading_size=256, **OPTIONS)
    assert compiled.temporary_bytes <= plan.temporary_bytes / 4
    assert compiled.aliased_bytes >= plan.kv_pool_bytes


@pytest.mark.parametrize(
    ("method", "program", "size"),
    [
        ("eagle3", "forward", 2048),
        ("eagle3", "draft_extend", 2048),
        ("eagle3", "draft_sample", 128),
        ("eagle3", "sample", 256),
        ("draft model", "draft_forward", 16),
        ("mtp", "draft_extend", 16),
    ],
)
def test_speculation_fits_its_plan_and_copies_no_weight_or_cache(method, program, size):
    config, options = DRAFTING[method]
    compiled, plan = compile_step(H100, config, program, size, **OPTIONS, **options)
    assert compiled.temporary_bytes <= plan.temporary_bytes
    if size == 16:
        assert_no_matrix_is_copied(compiled)
    if "sample" not in program:
        assert_built_for(H100, compiled)
        assert compiled.aliased_bytes >= plan.kv_pool_bytes


@pytest.mark.parametrize(
    ("model", "program", "size"),
    [
        ("qwen3-vl", "encode_image", 8192),
        ("qwen3-vl", "image_forward", 2048),
        ("gemma 3", "encode_image", 256),
        ("gemma 3", "image_forward", 2048),
        ("gemma 4", "encode_image", 280),
    ],
)
def test_towers_and_steps_with_images_fit_their_plan(model, program, size):
    compiled, plan = compile_step(H100, VISION[model], program, size, **OPTIONS)
    assert compiled.temporary_bytes <= plan.temporary_bytes
    if program == "image_forward":
        assert compiled.aliased_bytes >= plan.kv_pool_bytes
    else:
        assert_built_for(H100, compiled)
        assert_layers_are_straight_code(compiled)


@pytest.mark.parametrize(("card", "tokens"), [(H100, 16), (A100, 2048)])
def test_adapters_are_read_in_their_slots(card, tokens):
    compiled, plan = compile_step(card, LLAMA_8B_GPTQ, "forward", tokens, **OPTIONS, **ADAPTERS)
    assert_layers_are_straight_code(compiled)
    assert_built_for(card, compiled)
    assert compiled.temporary_bytes <= (plan.temporary_bytes if tokens > 16 else 40 * MIB)


@pytest.mark.parametrize("program", ["forward", "readout"])
def test_a_batch_invariant_step_fits_its_plan_and_has_no_all_reduce(program):
    options = {"batch_invariant": True, "tensor_parallel_size": 4, "hidden_state_layers": [7]}
    compiled, plan = compile_step(H100, LLAMA_8B, program, 256, **OPTIONS, **options)
    assert compiled.temporary_bytes <= plan.temporary_bytes
    assert " all-reduce" not in compiled.text


def test_16_bits_cross_between_cards():
    compiled, _ = compile_step(H100, LLAMA_8B, "forward", 64, tensor_parallel_size=4, **OPTIONS)
    [layer] = compiled.layer_loops
    shapes = [each.shape.partition("{")[0] for each in layer if "all-reduce" in each.opcode]
    assert shapes == ["bf16[64,4096]"] * 2


@pytest.mark.parametrize("devices", [1, 4])
def test_the_sampler_has_two_conditionals_and_three_copies_of_the_logits(devices):
    options = {"tensor_parallel_size": devices, **OPTIONS}
    compiled, _ = compile_step(H100, LLAMA_8B, "sample", 256, **options)
    assert len(re.findall(r" conditional\(", compiled.text)) == 2
    assert compiled.temporary_bytes < 3.02 * 256 * LLAMA_8B["vocab_size"] * 4


@pytest.mark.parametrize("target", ["h100", "h100-4"])
def test_the_plan_is_within_a_tenth_of_the_compilers_account(tmp_path, target):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    report = jax_engine.plan(tmp_path, target, compile=True)
    plan, compiled = report.memory, report.compiled
    print(f"\n{report}")
    assert report.fits
    assert "The NVIDIA compiler's account" in str(report)
    assert compiled.temporary_bytes <= plan.temporary_bytes <= 1.1 * compiled.temporary_bytes
    assert compiled.total_bytes <= plan.total_bytes <= 1.01 * compiled.total_bytes


def test_a_plan_with_offload_is_not_compiled(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    with refused("compile cannot be used with cpu_offload_gb for an NVIDIA target"):
        jax_engine.plan(tmp_path, "h100", compile=True, cpu_offload_gb=1)
