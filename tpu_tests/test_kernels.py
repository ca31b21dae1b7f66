"""The kernels that the engine chooses for this machine's devices, on the shared tables of cases."""

import dataclasses

import jax
import pytest

from jax_engine import EngineOptions
from jax_engine.device import backend
from tests.support import attention_cases, cutoff_cases


@pytest.mark.parametrize("name", attention_cases.CASES)
def test_attention(name):
    case = attention_cases.CASES[name]
    arguments = case.kernel_arguments()
    chosen = backend.choose_attention(
        EngineOptions(kv_cache_dtype=case.codes or "auto"),
        arguments["dtype"],
        case.page_size,
        jax.default_backend(),
    )
    attention_cases.check(dataclasses.replace(chosen, **arguments), case)


@pytest.mark.parametrize("name", cutoff_cases.CASES)
def test_cutoff(name):
    cutoff_cases.check(backend.choose_cutoff(jax.default_backend()), name)
