"""What is particular to the CUDA kernels, in the interpreter."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_engine.pallas_kernels import mosaic_gpu
from jax_engine.pallas_kernels.attention.gpu import GpuAttention
from jax_engine.pallas_kernels.attention.interface import AttentionMetadata
from tests.support import attention_cases, gpu_interpreter, matmul_cases
from tests.support.attention_cases import CASES, Case
from tests.support.gpu_interpreter import SMALL_AMPERE
from tests.support.matmul_cases import DTYPES, LAYOUTS, name_of

pytestmark = [pytest.mark.newest_only, pytest.mark.usefixtures("no_races")]

LONG = ((200, 3), (200, 1), (200, 0), (1, 1), (2, 0))
SPLIT_CASES = {
    "whole": Case(LONG, kv_heads=1, group=1, page_size=64, dtype="bfloat16"),
    # Most of the splits are then empty.
    "window": Case(LONG, kv_heads=1, group=1, page_size=32, window=40),
}


@pytest.fixture
def ampere(monkeypatch):
    gpu_interpreter.add_ampere_instructions(monkeypatch)
    return SMALL_AMPERE


@pytest.mark.parametrize("case", SPLIT_CASES.values(), ids=SPLIT_CASES)
def test_a_split_context_matches_the_reference(case):
    attention_cases.check(gpu_interpreter.attention(**case.kernel_arguments()), case)


def test_one_long_context_fills_an_h100():
    kernel, unused = GpuAttention(**Case(()).kernel_arguments()), np.zeros(16)
    layout = AttentionMetadata(*map(jnp.int32, (1, [0, 1], [16_384], [[0]], unused, unused)))
    items = kernel.prepare(layout, heads=32, kv_heads=8).schedule.items
    assert 8 * np.count_nonzero(items.ends) == kernel.gpu.thread_blocks == 264


@pytest.mark.parametrize("name", CASES)
def test_attention_on_ampere(ampere, name):
    kernel = gpu_interpreter.attention(ampere, **CASES[name].kernel_arguments())
    attention_cases.check(kernel, CASES[name])


@pytest.mark.parametrize("layout", LAYOUTS, ids=name_of)
def test_quantized_products_on_ampere(ampere, layout):
    matmul_cases.check_quantized(
        gpu_interpreter.matmul(ampere, dtype=DTYPES[1], quantization=layout)
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_grouped_products_on_ampere(ampere, dtype):
    matmul_cases.check_grouped(gpu_interpreter.matmul(ampere, dtype=dtype).for_experts())


def test_a_card_without_fp8_instructions_reads_every_code():
    codes = np.arange(256, dtype=np.uint8).view(np.int8)
    values = mosaic_gpu.fp8_values(SMALL_AMPERE, jnp.asarray(codes))
    np.testing.assert_array_equal(values, codes.view(jnp.float8_e4m3fn).astype(np.float32))


@pytest.mark.parametrize("steps", [0, 1, 2, 3, 7])
@pytest.mark.parametrize("stages", [1, 2, 4])
def test_a_step_waits_for_its_own_copies_with_cp_async(monkeypatch, stages, steps):
    """Here a copy ends as late as it may: when a wait leaves too few in flight to include it."""
    in_flight, buffers, used = [], {}, []

    def copy(source, target, **style):
        buffers[target] = None
        in_flight.append((target, source))

    def wait(most_in_flight):
        while len(in_flight) > most_in_flight:
            buffers.update([in_flight.pop(0)])

    def copies(step, stage):
        return [(int(step), (int(stage), number)) for number in range(3)]

    def use(step, stage, carry):
        used.append([buffers[int(stage), number] for number in range(3)])

    instructions = {"copy_gmem_to_smem": copy, "wait_gmem_to_smem": wait}
    fake = types.SimpleNamespace(**instructions, OOBFillMode=plgpu.OOBFillMode)
    monkeypatch.setattr(mosaic_gpu, "plgpu", fake)
    pipeline = mosaic_gpu.Pipeline(SMALL_AMPERE, None, stages, jnp.int32(steps), copies, 3)
    with jax.disable_jit():
        pipeline.start()
        pipeline.run(use, None)
    assert (used, in_flight) == ([[step] * 3 for step in range(steps)], [])
