"""The kernels and whole steps, lowered for TPUs, and compiled if there is libtpu."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest

from jax_engine import OutOfMemoryError
from jax_engine.console import notice
from jax_engine.pallas_kernels.attention.tpu import TpuAttention
from jax_engine.pallas_kernels.matmul.tpu import TpuMatmul
from jax_engine.programs.base import ProgramKey
from tests.support import families
from tests.support.attention_cases import CASES, Case, abstract_inputs
from tests.support.compiling import assert_nothing_big_is_copied
from tests.support.configs import GEMMA_27B, LLAMA_8B, MINILM, QWEN_32B_AWQ
from tests.support.helpers import refused
from tests.support.matmul_cases import LAYOUTS, name_of
from tests.support.pooling import ENCODER
from tests.support.tiny_models import CONFIG

pytestmark = [pytest.mark.deviceless, pytest.mark.newest_only]

SLICES = ["v5e:2x2", "v6e:2x2"]
FAMILIES = [
    *("mistral", "mixtral", "qwen2", "qwen3", "qwen3 moe", "gemma 2", "gemma 3"),
    *("gemma 4, shared keys", "gemma 4, experts", "phi-3", "phi-4-mini", "gpt-2"),
]
KERNEL = "ragged_paged_attention"
SHAPES = {
    **{name: case for name, case in CASES.items() if not case.reach},  # That one takes XLA's path.
    "16 heads of 512": Case(((512,),), kv_heads=16, group=2, head_dim=512, page_size=256),
    "32 kv heads": Case(
        ((512,),), kv_heads=32, group=1, head_dim=128, page_size=128, dtype="bfloat16"
    ),
    "128 latent heads": Case(
        ((512,),), kv_heads=1, group=128, head_dim=576, latent_dim=512, page_size=128
    ),
    "group of 64": Case(
        ((512,),), kv_heads=1, group=64, head_dim=256, page_size=128, dtype="bfloat16"
    ),
}


def llama_8b(chips, **options):
    options = {"tensor_parallel_size": 4, "kv_cache_memory_bytes": 8 * 2**30, **options}
    return chips.resolve(LLAMA_8B, **options)


@pytest.mark.parametrize("case", SHAPES)
@pytest.mark.parametrize("topology", SLICES)
def test_the_kernel_builds_for_every_case(tpu, topology, case):
    chips = tpu(topology)
    kernel = TpuAttention(**SHAPES[case].kernel_arguments(), generation=chips.generation)
    chips.was_compiled = not (SHAPES[case].sinks or kernel.latent_dim or kernel.two_sided_window)
    built = chips.build_function(kernel, *abstract_inputs(kernel, SHAPES[case]))
    assert KERNEL in built.lowered_text


@pytest.mark.parametrize("layout", [None, *LAYOUTS], ids=name_of)
@pytest.mark.parametrize(
    ("topology", "dtype", "rows"),
    [("v5e:2x2", "bfloat16", 16), ("v6e:2x2", "bfloat16", 256), ("v6e:2x2", "float32", 16)],
)
def test_each_weight_layout_builds_and_stays_packed(tpu, topology, dtype, rows, layout):
    chips = tpu(topology)
    chips.was_compiled = not (layout and layout.has_factors)
    settings = {"dtype": jnp.dtype(dtype), "generation": chips.generation}
    kernel = TpuMatmul(**settings, quantization=layout, is_for_experts=True)
    packed, array = kernel.packed_format(4096, 4096), jax.ShapeDtypeStruct
    stack, x = array((8, *packed.shape), packed.dtype), array((rows, 4096), jnp.float32)
    product = functools.partial(kernel.matmul, outputs=4096)
    text, compiled = chips.build_function(product, x, stack, array((), "i4"), array((4,), "i4"))
    assert "panel_matmul" in text
    if compiled:
        assert compiled.memory_analysis().temp_size_in_bytes < 4096 * 4096 // 4


@pytest.mark.parametrize(
    ("topology", "options"),
    [
        ("v4:2x2x1", {}),
        ("v4:2x2x1", {"quantization": "int4"}),
        ("v5p:2x2x1", {"quantization": "int8", "kv_cache_dtype": "int8"}),
        ("tpu7x:2x2x1", {"quantization": "fp8", "kv_cache_dtype": "fp8"}),
    ],
    ids=str,
)
def test_llama_builds_for_other_generations(tpu, topology, options):
    chips = tpu(topology)
    resolved = llama_8b(chips, max_model_len=8192, **options)
    assert resolved.context.attention.generation == chips.generation
    assert KERNEL in chips.build(resolved, "forward", 2048).lowered_text


@pytest.mark.parametrize(
    ("topology", "context", "block_size"), [("v6e:2x2", 8192, 128), ("v5e:2x2", 131_072, 256)]
)
def test_the_largest_forward_pass_of_llama_8b_builds(tpu, topology, context, block_size):
    chips = tpu(topology)
    resolved = llama_8b(chips, max_model_len=context)
    assert resolved.scheduler.max_num_seqs == 256
    assert (resolved.max_model_len, resolved.cache.page_size) == (context, block_size)
    assert KERNEL in chips.build(resolved, "forward", 2048).lowered_text


@pytest.mark.parametrize(
    ("topology", "dtype"), [*((each, "bfloat16") for each in SLICES), ("v5e:2x2", "float32")]
)
def test_a_decode_step_copies_neither_the_pool_nor_a_layer(tpu, topology, dtype):
    chips = tpu(topology)
    resolved = llama_8b(chips, dtype=dtype, kv_cache_memory_bytes=4 * 2**30, max_model_len=8192)
    text, compiled = chips.build(resolved, "forward", 64)
    assert KERNEL in text
    if compiled:
        assert_nothing_big_is_copied(resolved, compiled)


def test_pairing_small_heads_does_not_copy_the_pool(tpu):
    chips, options = tpu("v6e:2x2"), {"kv_cache_memory_bytes": 2**32, "max_model_len": 8192}
    resolved = chips.resolve({**LLAMA_8B, "head_dim": 64}, **options)
    assert resolved.context.attention.pairs_heads(8)
    if compiled := chips.build(resolved, "forward", 64).compiled:
        assert_nothing_big_is_copied(resolved, compiled)


@pytest.mark.parametrize("backend", ["tpu", "xla"])
def test_heads_that_do_not_divide_the_mesh_build(tpu, backend):
    chips, options = tpu("v5e:2x2"), {"tensor_parallel_size": 4, "kv_cache_memory_bytes": 2**26}
    resolved = chips.resolve(CONFIG, attention_backend=backend, **options)
    assert (KERNEL in chips.build(resolved, "forward", 16).lowered_text) == (backend == "tpu")


def test_a_32b_awq_step_builds_from_a_float16_config(tpu, caplog):
    notice.cache_clear()
    chips = tpu("v5e:2x2")
    resolved = chips.resolve(QWEN_32B_AWQ, tensor_parallel_size=4, kv_cache_memory_bytes=2**33)
    assert resolved.context.matmul.dtype == jnp.bfloat16
    assert "float16 checkpoint is rounded to bfloat16" in caplog.text
    assert resolved.memory.weight_bytes < 4.7 * 2**30
    if decode := chips.build(resolved, "forward", 64).compiled:
        # Not even one layer's smallest matrix is ever held in bfloat16.
        assert decode.memory_analysis().temp_size_in_bytes < 2 * 5120 * 5120 // 4


@pytest.mark.parametrize("case", FAMILIES)
@pytest.mark.parametrize("topology", SLICES)
def test_each_family_builds(tpu, topology, case):
    chips, config = tpu(topology), {**families.config_of(case), "torch_dtype": "bfloat16"}
    resolved = chips.resolve(config, tensor_parallel_size=2, kv_cache_memory_bytes=2**26)
    assert KERNEL in chips.build(resolved, "forward", 32).lowered_text


def test_a_step_with_sliding_pages_builds(tpu):
    chips = tpu("v6e:2x2")
    resolved = chips.resolve(GEMMA_27B, tensor_parallel_size=4, max_model_len=32_768)
    assert [group.window for group in resolved.cache.groups] == [1024, None]
    chips.was_compiled = False
    assert KERNEL in chips.build(resolved, "forward", 64).lowered_text


@pytest.mark.parametrize(
    "model_type", ["qwen3-next", "olmo 3", "ministral 3", "modernbert", "mpnet"]
)
def test_families_with_their_own_blocks_build(tpu, model_type):
    chips, is_encoder = tpu("v6e:2x2"), model_type not in families.ALL_CASES
    config = {**ENCODER, "model_type": model_type} if is_encoder else families.config_of(model_type)
    resolved = chips.resolve(config, tensor_parallel_size=2, dtype="bfloat16")
    chips.was_compiled = False
    assert (KERNEL in chips.build(resolved, "forward", 32).lowered_text) == (model_type != "mpnet")


@pytest.mark.parametrize("topology", SLICES)
def test_an_encoders_whole_step_builds(tpu, topology):
    chips, options = tpu(topology), {"dtype": "bfloat16", "pooler_config": {"pooling_type": "MEAN"}}
    resolved = chips.resolve(MINILM, **options)
    assert resolved.context.attention.name == "tpu"
    if compiled := chips.analyze(resolved):
        assert 0 < compiled.total_bytes <= resolved.memory.total_bytes


def test_the_sampler_has_two_conditionals(tpu):
    chips = tpu("v6e:2x2")
    text = chips.build(llama_8b(chips), "sample", 256).lowered_text
    # A choice by platform is lowered as a conditional with one branch.
    assert len(re.findall(r"^( +).*stablehlo\.case.*\n(?:\1 .*\n)+\1}, {", text, re.MULTILINE)) == 2


def test_the_fallback_of_a_step_has_no_kernel(tpu):
    chips = tpu("v6e:2x2")
    resolved = llama_8b(chips, quantization="int4", max_model_len=8192)
    *_, (kernels, portable) = chips.fallbacks(resolved)
    built = chips.build(portable, "forward", 64)
    assert kernels == ("attention", "matmul")
    assert "tpu_custom_call" not in built.lowered_text


def test_float32_asks_for_full_precision(tpu, monkeypatch, capsys):
    from jax.experimental import pallas as pl

    # The kernel is serialized in the lowered step; `debug` prints it as it is lowered.
    monkeypatch.setattr(pl, "pallas_call", functools.partial(pl.pallas_call, debug=True))
    chips = tpu("v6e:2x2")
    resolved = llama_8b(chips, dtype="float32", max_model_len=8192)
    lowered = (chips.lower(resolved, ProgramKey(kind, 16)) for kind in ("forward", "sample"))
    products = re.findall(r"stablehlo\.dot_general.*", "".join(each.as_text() for each in lowered))
    assert len(products) == 5
    assert all("[HIGHEST, HIGHEST]" in line for line in products)
    kernel_products = re.findall(r"tpu\.matmul.*", capsys.readouterr().out)
    assert kernel_products
    assert all("fp32" in line for line in kernel_products)


def test_a_page_table_too_big_for_scalar_memory_is_explained(tpu):
    with refused("scalar memory.*block_size=256", OutOfMemoryError):
        llama_8b(tpu("v5e:2x2"), block_size=16)


def test_the_largest_page_table_that_is_accepted_builds(tpu):
    chips = tpu("v5e:2x2")
    resolved = llama_8b(chips, block_size=128, max_model_len=98_304)
    assert KERNEL in chips.build(resolved, "forward", 2048).lowered_text
