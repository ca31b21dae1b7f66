"""Sets up the Pallas kernels. Importing Pallas is slow, so this is imported only when needed."""

import re
from typing import Any

import jax
import numpy as np

from jax_engine.pallas_kernels.attention import tpu
from jax_engine.pallas_kernels.attention.gpu import GpuAttention
from jax_engine.pallas_kernels.attention.interface import AttentionKernel
from jax_engine.pallas_kernels.gpu_generations import AMPERE, Gpu
from jax_engine.pallas_kernels.matmul.gpu import GpuMatmul
from jax_engine.pallas_kernels.matmul.interface import MatmulKernel
from jax_engine.pallas_kernels.matmul.tpu import TpuMatmul
from jax_engine.pallas_kernels.tpu_generations import GENERATIONS, SMALLEST
from jax_engine.platforms.hardware import Hardware

# An earlier JAX has neither mma nor cp.async, and it copies a layer's weights for cuBLAS.
_IS_EARLY_JAX = jax.__version_info__ < (0, 11, 2)


def matmul(name: str, dtype: np.dtype, hardware: Hardware) -> MatmulKernel:
    if name == "cuda":
        return GpuMatmul(dtype=dtype, gpu=_gpu(hardware), takes_dense=_IS_EARLY_JAX)
    return TpuMatmul(dtype=dtype, **_tpu_settings(name, hardware))


def attention(name: str, like: AttentionKernel, hardware: Hardware) -> AttentionKernel:
    if name == "cuda":
        return GpuAttention(gpu=_gpu(hardware), **like.settings)
    return tpu.TpuAttention(**_tpu_settings(name, hardware), **like.settings)


def card_obstacle(hardware: Hardware) -> str | None:
    is_nvidia = re.fullmatch(r"[0-9]+\.[0-9]+", hardware.generation)  # AMD's is such as gfx942.
    if not is_nvidia or _gpu(hardware).capability < AMPERE:
        return f"the CUDA kernels need an NVIDIA card from Ampere on, and this is {hardware.name}"
    if _IS_EARLY_JAX and not _gpu(hardware).has_wgmma:
        return f"on {hardware.name} the CUDA kernels need JAX 0.11.2 or later, and so Python 3.12"
    return None


def attention_obstacle(name: str, like: AttentionKernel, hardware: Hardware) -> str | None:
    if name == "tpu" and like.codes is not None:
        return like.page_obstacle(tpu.CODED_PAGE_MULTIPLES[like.codes])
    if name != "cuda":
        return like.page_obstacle(tpu.PAGE_MULTIPLE)
    if obstacle := card_obstacle(hardware):
        return obstacle
    kernel = GpuAttention(gpu=_gpu(hardware), **like.settings)
    if kernel.blocks.shared_bytes > kernel.gpu.buffer_bytes:
        return f"these heads of {like.head_dim} do not fit in the shared memory of {hardware.name}"
    return like.page_obstacle(kernel.page_multiple)


def tpu_page_table_problem(seqs: int, pages_per_seq: int) -> str | None:
    size = 4 * seqs * pages_per_seq
    if size <= tpu.MAX_PAGE_TABLE_BYTES:
        return None
    return (
        f"the page table takes {size} bytes, and a TPU's scalar memory has room for "
        f"{tpu.MAX_PAGE_TABLE_BYTES}"
    )


def _gpu(hardware: Hardware) -> Gpu:
    return Gpu.of(hardware.generation, hardware.cores)


def _tpu_settings(name: str, hardware: Hardware) -> dict[str, Any]:
    generation = GENERATIONS.get(hardware.generation, SMALLEST)
    return {"generation": generation, "interpret": name == "tpu_interpret"}
