"""The choices that depend on the kind of device. They are made once, from the mesh."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh

from jax_engine.console import notice
from jax_engine.device.hardware import Hardware
from jax_engine.device.sampler import Sampler
from jax_engine.errors import InvalidInputError
from jax_engine.models_flax.sharding import MESH_AXIS
from jax_engine.models_flax.spec import ModelSpec
from jax_engine.options import EngineOptions
from jax_engine.pallas_kernels.attention import cpu
from jax_engine.pallas_kernels.attention.interface import AttentionKernel
from jax_engine.pallas_kernels.attention.xla import XlaAttention
from jax_engine.pallas_kernels.cpu import library
from jax_engine.pallas_kernels.cutoff.cpu import CpuCutoff
from jax_engine.pallas_kernels.cutoff.interface import CutoffKernel
from jax_engine.pallas_kernels.cutoff.xla import XlaCutoff, xla_cutoff
from jax_engine.pallas_kernels.matmul.cpu import CpuMatmul
from jax_engine.pallas_kernels.matmul.interface import MatmulKernel
from jax_engine.pallas_kernels.matmul.xla import SlicedXlaMatmul, XlaMatmul


@dataclass(frozen=True, kw_only=True)
class Defaults:
    max_seqs: int
    max_tokens: int
    min_page_size: int


class Choice(NamedTuple):
    name: str  # Of a kernel, as its option spells it.
    why: str


_CPU_DEFAULTS = Defaults(max_seqs=64, max_tokens=512, min_page_size=16)
_TPU_DEFAULTS = Defaults(max_seqs=256, max_tokens=2048, min_page_size=128)
_GPU_DEFAULTS = Defaults(max_seqs=256, max_tokens=2048, min_page_size=64)
_TUNED_KERNELS = {"cpu": "cpu", "tpu": "tpu", "gpu": "cuda"}
_GPU_COMPILER_OPTIONS: dict[str, Any] = {
    # cuBLAS reads a layer's weights where they lie in their stack. Triton's products may copy them.
    "xla_gpu_enable_triton_gemm": False,
    # The plan has made room for the step. This pass counts the donated pool against a limit of its
    # own, and on a full card it would compute some products twice.
    "xla_disable_hlo_passes": "rematerialization",
}


def make_mesh(devices: Sequence[jax.Device], size: int) -> Mesh:
    if size > len(devices):
        raise InvalidInputError(
            f"tensor_parallel_size is {size}, but JAX sees {len(devices)} "
            f"{devices[0].platform} device(s)"
        )
    if size < len(devices):  # Part of a slice has no ring for JAX to order it by.
        return mesh_in_order(devices[:size])
    return jax.make_mesh((size,), (MESH_AXIS,), (AxisType.Auto,), devices=devices)


def mesh_in_order(devices: Sequence[jax.Device]) -> Mesh:
    return Mesh(np.array(devices), (MESH_AXIS,), axis_types=(AxisType.Auto,))


def defaults_for(platform: str) -> Defaults:
    return {"cpu": _CPU_DEFAULTS, "tpu": _TPU_DEFAULTS}.get(platform, _GPU_DEFAULTS)


def compiler_options(platform: str) -> dict[str, Any]:
    """For each of the engine's programs. A flag would change the rest of the process too."""
    return _GPU_COMPILER_OPTIONS if platform == "gpu" else {}


def choose_buckets(matmul: MatmulKernel, platform: str, largest: int) -> list[int]:
    """The row counts that programs are compiled for. The cheaper padding is, the fewer we need."""
    doubling = [1 << power for power in range(largest.bit_length())]
    if isinstance(matmul, CpuMatmul):  # It skips padding rows.
        sizes = [1, *doubling[3::2]]
    else:  # An accelerator takes as long for one row as for 16.
        sizes = doubling if platform == "cpu" else doubling[4:]
    return [*(size for size in sizes if size < largest), largest]


def choose_dtype(asked: str, spec: ModelSpec, platform: str) -> np.dtype:
    if asked == "float16" and platform == "tpu":
        raise InvalidInputError("dtype='float16' is not supported on TPU; use 'bfloat16'")
    if asked != "auto":
        return jnp.dtype(asked)
    if spec.checkpoint_dtype == "float16" and platform in ("cpu", "tpu"):
        notice("this float16 checkpoint is rounded to bfloat16; dtype='float32' keeps it exact")
        return jnp.dtype("bfloat16")
    is_16_bit = spec.checkpoint_dtype in ("bfloat16", "float16")
    return jnp.dtype(spec.checkpoint_dtype if is_16_bit else "float32")


def choose_reduce_dtype(dtype: np.dtype, platform: str, devices: int) -> str:
    """Rounding the partial sums pays only where they cross a link."""
    return dtype.name if platform != "cpu" and devices > 1 else "float32"


def choose_matmul(options: EngineOptions, dtype: np.dtype, hardware: Hardware) -> MatmulKernel:
    name = settle_matmul(options, dtype, hardware).name
    if name == "cpu":
        return CpuMatmul(dtype=dtype, instruction_set=library.instruction_sets()[0])
    if name == "xla":
        return (SlicedXlaMatmul if hardware.platform == "cpu" else XlaMatmul)(dtype=dtype)
    from jax_engine.device import pallas_choices

    return pallas_choices.matmul(name, dtype, hardware)


def choose_attention(
    options: EngineOptions, dtype: np.dtype, page_size: int, largest_head: int, hardware: Hardware
) -> AttentionKernel:
    """Each layer then sets its own head size and scale."""
    codes: Any = None if options.kv_cache_dtype == "auto" else options.kv_cache_dtype
    plain = XlaAttention(
        dtype=dtype, page_size=page_size, codes=codes, head_dim=largest_head, scale=1
    )
    name = settle_attention(options, plain, hardware).name
    if name == "cpu":
        return cpu.CpuAttention(instruction_set=library.instruction_sets()[0], **plain.settings)
    if name == "xla":
        return plain
    from jax_engine.device import pallas_choices

    return pallas_choices.attention(name, plain, hardware)


def settle_matmul(options: EngineOptions, dtype: np.dtype, hardware: Hardware) -> Choice:
    def obstacle(name: str) -> str | None:
        if name != "cuda":
            return _cpu_obstacle(dtype) if name == "cpu" else None
        from jax_engine.device import pallas_choices

        return pallas_choices.card_obstacle(hardware)

    return _settle("matmul_backend", options.matmul_backend, hardware, obstacle)


def settle_attention(options: EngineOptions, like: AttentionKernel, hardware: Hardware) -> Choice:
    def obstacle(name: str) -> str | None:
        if name == "cpu":
            return like.page_obstacle(cpu.PAGE_MULTIPLE) or _cpu_obstacle(like.dtype)
        from jax_engine.device import pallas_choices

        return pallas_choices.attention_obstacle(name, like, hardware)

    return _settle("attention_backend", options.attention_backend, hardware, obstacle)


def choose_cutoff(platform: str) -> CutoffKernel:
    if platform != "cpu":
        return XlaCutoff()
    sets = library.instruction_sets()
    return CpuCutoff(sets[0]) if sets else xla_cutoff


def choose_sampler(options: EngineOptions, vocab_size: int, platform: str) -> Sampler:
    most = vocab_size if options.max_logprobs == -1 else min(options.max_logprobs, vocab_size)
    return Sampler(
        logprobs_mode=options.logprobs_mode,
        max_logprobs=most,
        cutoff=choose_cutoff(platform),
        # The sampler passes over its logits many times, so a CPU takes what its cache can hold.
        rows_at_once=4 if platform == "cpu" else None,
        skips_stages=platform == "cpu",
    )


def _settle(
    option: str, asked: str, hardware: Hardware, find_obstacle: Callable[[str], str | None]
) -> Choice:
    """A kernel that was asked for by name is used or refused."""
    name = _TUNED_KERNELS.get(hardware.platform, "xla") if asked == "auto" else asked
    why = (
        f"it is the one for {hardware.platform} devices" if asked == "auto" else f"{option} says so"
    )
    if name == "xla":
        return Choice(name, why)
    obstacle: str | None = f"the devices are of type {hardware.platform}"
    if hardware.platform == {"tpu": "tpu", "cuda": "gpu"}.get(name, "cpu"):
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
