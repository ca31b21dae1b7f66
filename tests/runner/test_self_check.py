"""The check of an accelerator's kernels at start-up, tried on the interpreter and the CPU's."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest

from jax_engine import JaxEngineError
from jax_engine.console import notice
from jax_engine.pallas_kernels.attention import gpu_tiles
from jax_engine.pallas_kernels.attention.cpu import CpuAttention
from jax_engine.pallas_kernels.attention.tpu import TpuAttention
from jax_engine.pallas_kernels.gpu_generations import HOPPER, Gpu
from jax_engine.pallas_kernels.matmul.cpu import CpuMatmul
from jax_engine.pallas_kernels.matmul.tpu import TpuMatmul
from jax_engine.runner import self_check
from tests.support import gpu_interpreter
from tests.support.attention_cases import CASES
from tests.support.helpers import (
    assert_same_outputs,
    generate,
    greedy,
    random_prompts,
    refused,
    small_llm,
)
from tests.support.matmul_cases import DTYPES, LAYOUTS, name_of

pytestmark = pytest.mark.newest_only
attend, multiply = CpuAttention.__call__, CpuMatmul.matmul


def wrong_scale(self, *arguments):
    return attend(dataclasses.replace(self, scale=1.01 * self.scale), *arguments)


def leaks_unused_memory(self, *arguments):
    out, pool = attend(self, *arguments)
    return out + 0 * pool[0].sum(), pool


def does_not_compile(self, *arguments):
    raise RuntimeError("Mosaic failed\nat length")


def wrong_matrix(self, x, stack, first, *rest):
    return multiply(self, x, stack, first - 1, *rest)


FAULTS = {
    "wrong scale": ("attention", CpuAttention, "__call__", wrong_scale, "is off by"),
    "NaN": ("attention", CpuAttention, "__call__", leaks_unused_memory, "is off by nan"),
    "no compile": ("attention", CpuAttention, "__call__", does_not_compile, "Mosaic failed"),
    "wrong matrix": ("matmul", CpuMatmul, "matmul", wrong_matrix, "is off by"),
}


@pytest.fixture
def _fresh_traces():
    """JAX takes a kernel with a planted fault to be equal to one without."""
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.usefixtures("_fresh_traces")
@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_kernel_is_replaced_unless_it_was_named(
    llm, tiny_model, monkeypatch, caplog, fault
):
    prompts, params = random_prompts(20), greedy(4, logprobs=1)
    expected = generate(llm, prompts, params)
    operation, *patch, cause = FAULTS[fault]
    monkeypatch.setattr(self_check, "CHECKED_KERNELS", ("cpu",))
    monkeypatch.setattr(*patch)
    notice.cache_clear()

    with small_llm(tiny_model) as fallen_back:
        info = fallen_back.info
        kernels = {"attention": info.attention_kernel, "matmul": info.matmul_kernel}
        assert [name for name, kernel in kernels.items() if kernel == "xla"] == [operation]
        assert_same_outputs(generate(fallen_back, prompts, params), expected)
    assert f"using {operation}_backend='xla'" in caplog.text
    assert cause in caplog.text
    with refused(f"{operation}_backend='cpu' failed its check.*{cause}", JaxEngineError):
        small_llm(tiny_model, **{f"{operation}_backend": "cpu"})


@pytest.mark.parametrize("case", ["bfloat16", "fp8", "int8", "both ways"])
def test_the_tpu_attention_kernel_passes(case):
    self_check.check_attention(TpuAttention(**CASES[case].kernel_arguments(), interpret=True), 2, 1)


@pytest.mark.parametrize("layout", [None, *LAYOUTS], ids=name_of)
def test_sound_products_pass(layout):
    for dtype in DTYPES:
        kernel = CpuMatmul(dtype=dtype, quantization=layout, instruction_set="baseline")
        self_check.check_matmul(kernel)
    self_check.check_matmul(
        TpuMatmul(dtype=jnp.dtype("bfloat16"), quantization=layout, interpret=True)
    )


@pytest.mark.parametrize("case", ["bfloat16", "int8"])
def test_the_cuda_attention_kernel_passes(case):
    self_check.check_attention(gpu_interpreter.attention(**CASES[case].kernel_arguments()), 2, 1)


def test_the_check_meets_a_split_context(monkeypatch):
    def only_the_first(results, log_totals, schedule, sinks, merge=gpu_tiles.merge_splits):
        return merge(results, log_totals, schedule._replace(places=schedule.places[..., :1]), sinks)

    monkeypatch.setattr(gpu_tiles, "merge_splits", only_the_first)
    kernel = gpu_interpreter.attention(Gpu(HOPPER, 8), **CASES["bfloat16"].kernel_arguments())
    with pytest.raises(ArithmeticError, match="is off by"):
        self_check.check_attention(kernel, 1, 1)


@pytest.mark.parametrize("layout", [None, LAYOUTS[1]], ids=name_of)
def test_the_cuda_products_pass(layout):
    kernel = gpu_interpreter.matmul(dtype=DTYPES[1], quantization=layout)
    self_check.check_matmul(kernel if layout else kernel.for_experts())
