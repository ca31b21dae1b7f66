"""What the TPU kernels need to know of a chip."""

from dataclasses import dataclass
from typing import Any, TypeAlias

from jax.experimental.pallas import tpu as pltpu

LANES = 128
SUBLANES = 8  # Of 32 bits. Narrower types pack more rows into a tile.
_MIB = 2**20

# An array or an allocation outside a kernel, and a reference to it inside.
Ref: TypeAlias = Any


@dataclass(frozen=True)
class TpuGeneration:
    """A TPU chip's vector memory and cores."""

    name: str
    vmem_bytes: int
    cores: int = 1  # That share the "parallel" axes of one grid.

    @property
    def block_bytes(self) -> int:
        """For a kernel's buffers. The rest is for its spills, and for what XLA keeps on chip."""
        return min(self.vmem_bytes * 3 // 8, 24 * _MIB)

    def compiler_params(self, *axes: Any) -> pltpu.CompilerParams:
        limit = min(self.vmem_bytes * 15 // 16, 48 * _MIB)
        # Checking a DMA's bounds takes longer than starting it. The interpreter still checks.
        return pltpu.CompilerParams(
            dimension_semantics=axes, vmem_limit_bytes=limit, disable_bounds_checks=True
        )


GENERATIONS = {
    each.name: each
    for each in (
        TpuGeneration("v4", 16 * _MIB, cores=2),
        TpuGeneration("v5e", 128 * _MIB),
        TpuGeneration("v5p", 64 * _MIB, cores=2),
        TpuGeneration("v6e", 128 * _MIB),
        TpuGeneration("v7x", 64 * _MIB),
    )
}
SMALLEST = TpuGeneration("unknown", 16 * _MIB)


def interpreter(is_wanted: bool) -> Any:
    return is_wanted and pltpu.InterpretParams(uninitialized_memory="nan", detect_races=True)
