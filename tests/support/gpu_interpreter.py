"""The CUDA kernels in Pallas's interpreter, with NaN-filled memory and race detection."""

import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_engine.pallas_kernels.attention.gpu import GpuAttention
from jax_engine.pallas_kernels.gpu_generations import AMPERE, HOPPER, Gpu
from jax_engine.pallas_kernels.matmul.gpu import GpuMatmul

# With few multiprocessors, small cases are split, and a thread block takes several work items.
SMALL_HOPPER, SMALL_AMPERE = Gpu(HOPPER, 3), Gpu(AMPERE, 3)


def settings():
    return plgpu.InterpretGPUParams(uninitialized_memory="nan", detect_races=True)


def attention(gpu=SMALL_HOPPER, **arguments):
    return GpuAttention(**arguments, gpu=gpu, interpret=settings())


def matmul(gpu=SMALL_HOPPER, **arguments):
    return GpuMatmul(**arguments, gpu=gpu, interpret=settings())


def add_ampere_instructions(monkeypatch):
    """The interpreter has neither mma nor cp.async. Here a copy ends at once, so its waits have a
    test of their own."""
    with_barrier = plgpu.copy_gmem_to_smem

    def copy(source, target, barrier=None, **style):
        if barrier is None:
            target[...] = source[...]
        else:
            with_barrier(source, target, barrier, **style)

    def mma(sums, left, right):
        return sums + jnp.dot(left, right, preferred_element_type=sums.dtype)

    monkeypatch.setattr(plgpu, "copy_gmem_to_smem", copy)
    monkeypatch.setattr(plgpu, "wait_gmem_to_smem", lambda in_flight: None, raising=False)
    monkeypatch.setattr(plgpu, "mma", mma, raising=False)
