"""The CUDA kernel lowers for an H100. That needs no GPU, and stops short of NVIDIA's compiler."""

import dataclasses

import jax
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh

from jax_engine import EngineOptions
from jax_engine.console import notice
from jax_engine.device import backend
from jax_engine.device.blueprint import draw_up
from jax_engine.device.programs import Program
from jax_engine.loaders.model import Description
from jax_engine.pallas_kernels.attention.gpu import GpuAttention
from jax_engine.planning.targets import find_target
from tests.support.attention_cases import CASES, abstract_inputs
from tests.support.compiling import LLAMA_8B
from tests.support.helpers import refused

H100 = find_target("h100", 1).hardware


def lowered_for_h100(trace, mesh):
    device = AbstractDevice("NVIDIA H100 80GB HBM3", None, "cuda")
    with jax.sharding.use_abstract_mesh(mesh.update(abstract_device=device)):
        return trace().lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.newest_only
@pytest.mark.parametrize("name", CASES)
def test_the_kernel_lowers(name):
    case = CASES[name]
    if case.head_dim > 128:  # In float32 these would not fit in shared memory.
        case = dataclasses.replace(case, dtype="bfloat16")
    kernel = GpuAttention(**case.kernel_arguments())
    inputs = abstract_inputs(kernel, case)
    text = lowered_for_h100(lambda: jax.jit(kernel).trace(*inputs), AbstractMesh((), ()))
    assert "mosaic_gpu" in text


@pytest.mark.parametrize("options", [{}, {"dtype": "float16", "quantization": "int4"}], ids=str)
def test_the_whole_step_of_llama_8b_lowers(options):
    chosen = EngineOptions(**options)
    description = Description(LLAMA_8B, chosen.quantization)
    programs = draw_up(description, chosen, jax.devices(), hardware=H100).programs
    for program in (Program("trunk", 2048), Program("sample", 256)):
        text = programs.lower(program, "cuda").as_text()
        assert ("mosaic_gpu" in text) == (program.kind == "trunk")


def test_other_cards_get_the_portable_kernel(caplog):
    def choose(hardware, asked, dtype="float16", head_dim=128):
        options = EngineOptions(attention_backend=asked)
        return backend.choose_attention(options, np.dtype(dtype), 16, head_dim, hardware).name

    notice.cache_clear()
    a100 = dataclasses.replace(H100, name="A100", generation="8.0")
    assert (choose(H100, "auto"), choose(a100, "auto")) == ("cuda", "xla")
    assert choose(H100, "auto", "float32", 512) == "xla"
    assert "needs a Hopper GPU" in caplog.text
    with refused("attention_backend='cuda' cannot be used.*this is A100"):
        choose(a100, "cuda")
