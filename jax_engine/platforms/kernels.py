"""Chooses an engine's dtype, kernels and buckets, once."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_engine.console import notice
from jax_engine.errors import InvalidInputError
from jax_engine.models_flax.layers.base import HeadSize
from jax_engine.options import EngineOptions
from jax_engine.pallas_kernels.attention import cpu
from jax_engine.pallas_kernels.attention.interface import AttentionKernel
from jax_engine.pallas_kernels.attention.xla import XlaAttention
from jax_engine.pallas_kernels.cpu import library
from jax_engine.pallas_kernels.cutoff.cpu import CpuCutoff
from jax_engine.pallas_kernels.cutoff.interface import CutoffKernel
from jax_engine.pallas_kernels.cutoff.xla import XlaCutoff, xla_cutoff
from jax_engine.pallas_kernels.delta_net.cpu import CpuDeltaNet
from jax_engine.pallas_kernels.delta_net.interface import DeltaNetKernel
from jax_engine.pallas_kernels.delta_net.xla import XlaDeltaNet
from jax_engine.pallas_kernels.matmul.cpu import CpuMatmul
from jax_engine.pallas_kernels.matmul.interface import MatmulKernel
from jax_engine.pallas_kernels.matmul.xla import SlicedXlaMatmul, XlaMatmul
from jax_engine.platforms.hardware import Hardware
from jax_engine.platforms.platform import Platform, get_platform


class Choice(NamedTuple):
    """A kernel, as its option spells it, and the reason for it."""

    name: str
    why: str


def choose_buckets(matmul: MatmulKernel, platform: Platform, largest: int) -> tuple[int, ...]:
    """The row counts that programs are compiled for. The cheaper padding is, the fewer we need."""
    sizes = [1 << power for power in range(largest.bit_length())]
    if isinstance(matmul, CpuMatmul):  # It skips padding rows.
        sizes = [1, *sizes[3::2]]
    return (*(size for size in sizes if platform.min_bucket <= size < largest), largest)


def platform_for_pooling(platform: Platform) -> Platform:
    """An encoder has many small loops. On few cores, XLA's threads for them only delay ours."""
    if not platform.is_cpu or library.usable_cores() > 4:
        return platform
    serial = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
    return replace(platform, compiler_options=platform.compiler_options | serial)


def choose_dtype(asked: str, stored: str, platform: Platform) -> np.dtype:
    if asked == "float16" and platform.float16 == "refused":
        name = platform.name.upper()
        raise InvalidInputError(f"dtype='float16' is not supported on {name}; use 'bfloat16'")
    if asked != "auto":
        return jnp.dtype(asked)
    if stored == "float16" and platform.float16 != "fast":
        notice("this float16 checkpoint is rounded to bfloat16; dtype='float32' keeps it exact")
        return jnp.dtype("bfloat16")
    return jnp.dtype(stored if stored in ("bfloat16", "float16") else "float32")


def choose_matmul(options: EngineOptions, dtype: np.dtype, hardware: Hardware) -> MatmulKernel:
    name = settle_matmul(options, dtype, hardware).name
    if name == "cpu":
        return CpuMatmul(dtype=dtype, instruction_set=library.instruction_sets()[0])
    if name == "xla":
        return (SlicedXlaMatmul if hardware.platform == "cpu" else XlaMatmul)(dtype=dtype)
    from jax_engine.platforms import pallas

    return pallas.matmul(name, dtype, hardware)


def choose_attention(
    options: EngineOptions, dtype: np.dtype, page_size: int, largest: HeadSize, hardware: Hardware
) -> AttentionKernel:
    """Each layer then sets its own head size and scale."""
    codes: Any = None if options.kv_cache_dtype == "auto" else options.kv_cache_dtype
    sizes = largest._asdict()
    plain = XlaAttention(dtype=dtype, page_size=page_size, codes=codes, scale=1, **sizes)
    name = settle_attention(options, plain, hardware).name
    if name == "cpu":
        return cpu.CpuAttention(instruction_set=library.instruction_sets()[0], **plain.settings)
    if name == "xla":
        return plain
    from jax_engine.platforms import pallas

    return pallas.attention(name, plain, hardware)


def choose_delta_net(attention: AttentionKernel) -> DeltaNetKernel:
    if isinstance(attention, cpu.CpuAttention):
        return CpuDeltaNet(instruction_set=attention.instruction_set)
    return XlaDeltaNet()


def settle_matmul(options: EngineOptions, dtype: np.dtype, hardware: Hardware) -> Choice:
    def obstacle(name: str) -> str | None:
        if name != "cuda":
            return _cpu_obstacle(dtype) if name == "cpu" else None
        from jax_engine.platforms import pallas

        return pallas.card_obstacle(hardware)

    return _settle("matmul_backend", options.matmul_backend, hardware, obstacle)


def settle_attention(options: EngineOptions, like: AttentionKernel, hardware: Hardware) -> Choice:
    def obstacle(name: str) -> str | None:
        if name == "cpu":
            return like.page_obstacle(cpu.PAGE_MULTIPLE) or _cpu_obstacle(like.dtype)
        from jax_engine.platforms import pallas

        return pallas.attention_obstacle(name, like, hardware)

    return _settle("attention_backend", options.attention_backend, hardware, obstacle)


def choose_cutoff(platform: Platform) -> CutoffKernel:
    if not platform.is_cpu:
        return XlaCutoff()
    sets = library.instruction_sets()
    return CpuCutoff(sets[0]) if sets else xla_cutoff


def _settle(
    option: str, asked: str, hardware: Hardware, find_obstacle: Callable[[str], str | None]
) -> Choice:
    """A kernel that was asked for by name is used or refused."""
    own = get_platform(hardware.platform).kernels
    name = own if asked == "auto" else asked
    why = (
        f"it is the one for {hardware.platform} devices" if asked == "auto" else f"{option} says so"
    )
    if name == "xla":
        return Choice(name, why)
    obstacle: str | None = f"the devices are of type {hardware.platform}"
    if own == ("cpu" if name == "tpu_interpret" else name):
        obstacle = find_obstacle(name)
    if obstacle is None:
        return Choice(name, why)
    if asked != "auto":
        raise InvalidInputError(f"{option}={asked!r} cannot be used: {obstacle}")
    notice(f"using the slower XLA path: {obstacle}")
    return Choice("xla", obstacle)


def _cpu_obstacle(dtype: np.dtype) -> str | None:
    if not library.instruction_sets():
        return "the CPU kernels were not built (reinstall with a C++20 compiler)"
    return None if dtype in library.DTYPES else f"the CPU kernels do not take {dtype}"
