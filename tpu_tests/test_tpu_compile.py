"""The real TPU compiler, on described topologies. It needs libtpu and no TPU."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jax_engine import OutOfMemoryError
from jax_engine.console import notice
from jax_engine.device.chips import chip_of
from jax_engine.device.programs import Program
from jax_engine.pallas_kernels.attention.tpu import TpuAttention
from jax_engine.pallas_kernels.matmul.tpu import TpuMatmul
from jax_engine.pallas_kernels.tpu_generations import GENERATIONS
from jax_engine.planning.proof import analyze
from tests.support import families
from tests.support.attention_cases import CASES, Case, abstract_inputs
from tests.support.compiling import (
    LLAMA_8B,
    QWEN_32B_AWQ,
    assert_nothing_big_is_copied,
    blueprint_for,
    devices_of,
)
from tests.support.helpers import refused
from tests.support.matmul_cases import LAYOUTS, name_of
from tests.support.tiny_models import CONFIG

pytestmark = pytest.mark.tpu_compiler

SLICES = ["v5e:2x2", "v6e:2x2"]
FAMILIES = [
    *("mistral", "mixtral", "qwen2", "qwen3", "qwen3 moe", "gemma 2", "gemma 3"),
    *("gemma 4, shared keys", "gemma 4, experts", "phi-3", "phi-4-mini", "gpt-2"),
]
KERNEL = "ragged_paged_attention"
SHAPES = {
    **CASES,
    "16 heads of 512": Case(((512,),), kv_heads=16, group=2, head_dim=512, page_size=256),
    "32 kv heads": Case(
        ((512,),), kv_heads=32, group=1, head_dim=128, page_size=128, dtype="bfloat16"
    ),
    "group of 64": Case(
        ((512,),), kv_heads=1, group=64, head_dim=256, page_size=128, dtype="bfloat16"
    ),
}


def llama_8b(topology, **options):
    options = {"tensor_parallel_size": 4, "kv_cache_memory_bytes": 8 * 2**30, **options}
    return blueprint_for(LLAMA_8B, devices_of(topology), **options)


def compile_for(topology, function, *arguments):
    mesh = Mesh(devices_of(topology)[:1], ("model",))
    sharding = NamedSharding(mesh, PartitionSpec())
    placed = jax.tree.map(lambda each: each.update(sharding=sharding), arguments)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return jax.jit(function).lower(*placed).compile()


def generation_of(topology):
    return GENERATIONS[chip_of(devices_of(topology)[0].device_kind).generation]


@pytest.mark.parametrize("case", SHAPES)
@pytest.mark.parametrize("topology", SLICES)
def test_the_kernel_compiles_for_every_case(topology, case):
    kernel = TpuAttention(**SHAPES[case].kernel_arguments(), generation=generation_of(topology))
    assert KERNEL in compile_for(topology, kernel, *abstract_inputs(kernel, SHAPES[case])).as_text()


@pytest.mark.parametrize("layout", [None, *LAYOUTS], ids=name_of)
@pytest.mark.parametrize(
    ("topology", "dtype", "rows"),
    [("v5e:2x2", "bfloat16", 16), ("v6e:2x2", "bfloat16", 256), ("v6e:2x2", "float32", 16)],
)
def test_each_weight_layout_compiles_and_stays_packed(topology, dtype, rows, layout):
    settings = {"dtype": jnp.dtype(dtype), "generation": generation_of(topology)}
    kernel = TpuMatmul(**settings, quantization=layout, is_for_experts=True)
    packed, array = kernel.packed_format(4096, 4096), jax.ShapeDtypeStruct
    stack, x = array((8, *packed.shape), packed.dtype), array((rows, 4096), jnp.float32)
    product = functools.partial(kernel.matmul, outputs=4096)
    compiled = compile_for(topology, product, x, stack, array((), "int32"), array((4,), "int32"))
    assert "panel_matmul" in compiled.as_text()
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
def test_llama_compiles_for_other_generations(topology, options):
    blueprint = llama_8b(topology, max_model_len=8192, **options)
    assert blueprint.parts.attention.generation == generation_of(topology)
    assert KERNEL in blueprint.programs.lower(Program("trunk", 2048)).compile().as_text()


@pytest.mark.parametrize(
    ("topology", "context", "block_size"), [("v6e:2x2", 8192, 128), ("v5e:2x2", 131_072, 256)]
)
def test_the_largest_trunk_of_llama_8b_compiles(topology, context, block_size):
    blueprint = llama_8b(topology, max_model_len=context)
    limits, programs = blueprint.limits, blueprint.programs
    assert (limits.max_seqs, limits.max_model_len, limits.page_size) == (256, context, block_size)
    assert KERNEL in programs.lower(Program("trunk", 2048)).compile().as_text()


@pytest.mark.parametrize(
    ("topology", "dtype"), [*((each, "bfloat16") for each in SLICES), ("v5e:2x2", "float32")]
)
def test_a_decode_step_copies_neither_the_pool_nor_a_layer(topology, dtype):
    blueprint = llama_8b(topology, dtype=dtype, kv_cache_memory_bytes=4 * 2**30, max_model_len=8192)
    compiled = blueprint.programs.lower(Program("trunk", 64)).compile()
    assert_nothing_big_is_copied(blueprint, compiled)


def test_pairing_small_heads_does_not_copy_the_pool():
    options = {"kv_cache_memory_bytes": 2**32, "max_model_len": 8192}
    blueprint = blueprint_for({**LLAMA_8B, "head_dim": 64}, devices_of("v6e:2x2"), **options)
    assert blueprint.parts.attention.pairs_heads(8)
    assert_nothing_big_is_copied(
        blueprint, blueprint.programs.lower(Program("trunk", 64)).compile()
    )


@pytest.mark.parametrize("backend", ["tpu", "xla"])
def test_heads_that_do_not_divide_the_mesh_compile(backend):
    options = {
        "tensor_parallel_size": 4,
        "kv_cache_memory_bytes": 2**26,
        "attention_backend": backend,
    }
    programs = blueprint_for(CONFIG, devices_of("v5e:2x2"), **options).programs
    assert (KERNEL in programs.lower(Program("trunk", 16)).compile().as_text()) == (
        backend == "tpu"
    )


def test_a_32b_awq_step_compiles_from_a_float16_config(caplog):
    notice.cache_clear()
    options = {"tensor_parallel_size": 4, "kv_cache_memory_bytes": 8 * 2**30}
    blueprint = blueprint_for(QWEN_32B_AWQ, devices_of("v5e:2x2"), **options)
    assert blueprint.parts.matmul.dtype == jnp.bfloat16
    assert "float16 checkpoint is rounded to bfloat16" in caplog.text
    assert blueprint.memory.weight_bytes < 4.7 * 2**30
    # Not even one layer's smallest matrix is ever held in bfloat16.
    decode = blueprint.programs.lower(Program("trunk", 64)).compile()
    assert decode.memory_analysis().temp_size_in_bytes < 2 * 5120 * 5120 // 4


@pytest.mark.parametrize("case", FAMILIES)
@pytest.mark.parametrize("topology", SLICES)
def test_each_family_compiles(topology, case):
    config = {**families.config_of(case), "torch_dtype": "bfloat16"}
    options = {"tensor_parallel_size": 2, "kv_cache_memory_bytes": 2**26}
    programs = blueprint_for(config, devices_of(topology), **options).programs
    assert KERNEL in programs.lower(Program("trunk", 32)).compile().as_text()


@pytest.mark.parametrize("topology", SLICES)
def test_an_encoders_whole_step_compiles(topology):
    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 12}
    config = {"model_type": "bert", "vocab_size": 30_522, "num_hidden_layers": 6, **sizes}
    config["architectures"] = ["BertForSequenceClassification"]
    options = {"dtype": "bfloat16", "pooler_config": {"pooling_type": "MEAN"}}
    blueprint = blueprint_for(config, devices_of(topology), **options)
    assert blueprint.parts.attention.name == "tpu"
    compiled = analyze(blueprint)
    assert 0 < compiled.total_bytes <= blueprint.memory.total_bytes


def test_float32_asks_for_full_precision(monkeypatch, capsys):
    from jax.experimental import pallas as pl

    # The kernel is serialized in the lowered step; `debug` prints it as it is lowered.
    monkeypatch.setattr(pl, "pallas_call", functools.partial(pl.pallas_call, debug=True))
    programs = llama_8b("v6e:2x2", dtype="float32", max_model_len=8192).programs
    text = "".join(programs.lower(Program(kind, 16)).as_text() for kind in ("trunk", "sample"))
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert len(products) == 5
    assert all("[HIGHEST, HIGHEST]" in line for line in products)
    kernel_products = re.findall(r"tpu\.matmul.*", capsys.readouterr().out)
    assert kernel_products
    assert all("fp32" in line for line in kernel_products)


def test_a_page_table_too_big_for_scalar_memory_is_explained():
    with refused("scalar memory.*block_size=256", OutOfMemoryError):
        llama_8b("v5e:2x2", block_size=16)


def test_the_largest_page_table_that_is_accepted_compiles():
    programs = llama_8b("v5e:2x2", block_size=128, max_model_len=98_304).programs
    assert KERNEL in programs.lower(Program("trunk", 2048)).compile().as_text()
