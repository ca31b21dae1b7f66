"""The kernels that the engine chooses for this machine's devices, on the shared tables of cases."""

import dataclasses
import functools

import jax
import pytest

from jax_engine import EngineOptions
from jax_engine.models_flax.layers.base import HeadSize
from jax_engine.platforms import kernels
from jax_engine.platforms.hardware import Hardware
from jax_engine.platforms.platform import get_platform
from jax_engine.runner import self_check
from tests.support import attention_cases, cutoff_cases, delta_net_cases, matmul_cases
from tests.support.compiling import compiler_for
from tests.support.configs import LLAMA_8B
from tests.support.matmul_cases import DTYPES, LAYOUTS, name_of


@pytest.fixture(scope="module")
def hardware():
    return Hardware.of(jax.devices(), 1)


def matmul_kernel(hardware, dtype, layout=None):
    chosen = kernels.choose_matmul(EngineOptions(), dtype, hardware)
    return dataclasses.replace(chosen, quantization=layout)


@pytest.mark.parametrize("name", attention_cases.CASES)
def test_attention(hardware, name):
    case = attention_cases.CASES[name]
    arguments, options = case.kernel_arguments(), EngineOptions(kv_cache_dtype=case.codes or "auto")
    shape = arguments["dtype"], case.page_size, HeadSize(case.head_dim, case.latent_dim)
    chosen = kernels.choose_attention(options, *shape, hardware)
    attention_cases.check(dataclasses.replace(chosen, **arguments), case)


@pytest.mark.parametrize("name", delta_net_cases.CASES)
def test_delta_net(hardware, name):
    attention = kernels.choose_attention(EngineOptions(), DTYPES[1], 128, HeadSize(128), hardware)
    make = functools.partial(dataclasses.replace, kernels.choose_delta_net(attention))
    delta_net_cases.check(make, delta_net_cases.CASES[name])


@pytest.mark.parametrize("shape", matmul_cases.SHAPES, ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dense_products(hardware, dtype, shape):
    matmul_cases.check_dense(matmul_kernel(hardware, dtype), shape)


@pytest.mark.parametrize("layout", LAYOUTS, ids=name_of)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_quantized_products(hardware, dtype, layout):
    matmul_cases.check_quantized(matmul_kernel(hardware, dtype, layout))


@pytest.mark.parametrize("layout", [None, LAYOUTS[1]], ids=name_of)
def test_grouped_products(hardware, layout):
    matmul_cases.check_grouped(matmul_kernel(hardware, DTYPES[0], layout).for_experts())


@pytest.mark.parametrize("name", cutoff_cases.CASES)
def test_cutoff(name):
    cutoff_cases.check(kernels.choose_cutoff(get_platform(jax.default_backend())), name)


def test_the_start_up_check_finds_no_fault(monkeypatch):
    """Otherwise the engine would fall back, and the rest of the suite would pass on XLA."""
    monkeypatch.setattr(self_check, "CHECKED_KERNELS", (*self_check.CHECKED_KERNELS, "cpu"))
    config = {**LLAMA_8B, "num_hidden_layers": 1}
    compiler = compiler_for(config, jax.devices(), quantization="int4", max_model_len=256)
    assert self_check.find_faults(compiler.config, jax.devices()[0]) == {}
