"""Sets up the Pallas kernels. Importing Pallas is slow, so this is imported only when needed."""

from typing import Any

import numpy as np

from jax_engine.device.chips import HOPPER
from jax_engine.device.hardware import Hardware
from jax_engine.pallas_kernels.attention import gpu, tpu
from jax_engine.pallas_kernels.attention.interface import AttentionKernel
from jax_engine.pallas_kernels.matmul.tpu import TpuMatmul
from jax_engine.pallas_kernels.tpu_generations import GENERATIONS, SMALLEST
from jax_engine.scheduling.scheduler import Limits


def matmul(name: str, dtype: np.dtype, hardware: Hardware) -> TpuMatmul:
    return TpuMatmul(dtype=dtype, **_tpu_settings(name, hardware))


def attention(name: str, like: AttentionKernel, hardware: Hardware) -> AttentionKernel:
    if name == "cuda":
        return gpu.GpuAttention(**like.settings)
    return tpu.TpuAttention(**_tpu_settings(name, hardware), **like.settings)


def attention_obstacle(name: str, like: AttentionKernel, hardware: Hardware) -> str | None:
    if name == "tpu" and like.codes is not None:
        return like.page_obstacle(tpu.CODED_PAGE_MULTIPLES[like.codes])
    if name != "cuda":
        return like.page_obstacle(tpu.PAGE_MULTIPLE)
    if obstacle := like.page_obstacle(gpu.PAGE_MULTIPLE):
        return obstacle
    if hardware.generation != HOPPER:
        return f"the CUDA kernel needs a Hopper GPU, such as an H100, and this is {hardware.name}"
    if gpu.GpuAttention(**like.settings).blocks.shared_bytes > gpu.SHARED_BYTES:
        return f"these heads of {like.head_dim} do not fit in a GPU's shared memory"
    return None


def tpu_page_table_problem(limits: Limits) -> str | None:
    size = 4 * limits.max_seqs * limits.pages_for(limits.max_model_len)
    if size <= tpu.MAX_PAGE_TABLE_BYTES:
        return None
    return (
        f"the page table takes {size} bytes, and a TPU's scalar memory has room for "
        f"{tpu.MAX_PAGE_TABLE_BYTES}"
    )


def _tpu_settings(name: str, hardware: Hardware) -> dict[str, Any]:
    generation = GENERATIONS.get(hardware.generation, SMALLEST)
    return {"generation": generation, "interpret": name == "tpu_interpret"}
