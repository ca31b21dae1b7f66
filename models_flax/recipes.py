"""Recipes stand in for a model's arrays until they are loaded.

Each array is a stack with an entry for each layer of a run, or for each of their experts, so that
one loop body serves them all. The devices' blocks of an entry lie side by side on axis 1.
"""

from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jax_engine.models_flax.sharding import MESH_AXIS, Axis
from jax_engine.pallas_kernels.matmul.interface import MatmulKernel

# A checkpoint may hold a matrix as [inputs, outputs], and a token table with spare rows.
Form = Literal["plain", "transposed", "table"]


@dataclass(frozen=True)
class Source:
    """For each entry of a stack, a vector's tensor or a matrix's module in the checkpoint."""

    names: tuple[str, ...]
    axes: tuple[Axis, ...]
    form: Form = "plain"
    # Above 1, the devices hold different modules: each takes every such name, from its own on.
    owners: int = 1

    def name_for(self, entry: int, device: int) -> str:
        return self.names[entry * self.owners + device % self.owners]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A device's block is its share of each source, joined on their first axis."""

    sources: tuple[Source, ...]
    on_host: bool = False

    @property
    def block(self) -> jax.ShapeDtypeStruct:
        raise NotImplementedError

    @property
    def entries(self) -> int:
        return len(self.sources[0].names) // self.sources[0].owners

    @property
    def names(self) -> list[str]:
        return [name for source in self.sources for name in source.names]

    @property
    def outputs(self) -> int:
        return sum(source.axes[0].local_size for source in self.sources)

    @property
    def is_sharded(self) -> bool:
        return self.sources[0].owners > 1 or any(axis.shares for axis in self.sources[0].axes)

    @property
    def device_bytes(self) -> int:
        return self.entries * self.block.size * self.block.dtype.itemsize

    def abstract(self, mesh: Mesh) -> jax.ShapeDtypeStruct:
        first, *rest = self.block.shape
        shape = (self.entries, first * (mesh.size if self.is_sharded else 1), *rest)
        partition = PartitionSpec(None, MESH_AXIS) if self.is_sharded else PartitionSpec()
        sharding = NamedSharding(
            mesh, partition, memory_kind="pinned_host" if self.on_host else None
        )
        return jax.ShapeDtypeStruct(shape, self.block.dtype, sharding=sharding)


@dataclass(frozen=True, kw_only=True)
class VectorRecipe(Recipe):
    """These are small, and stay in float32."""

    # Then it is zeros if the checkpoint lacks it, and one number may stand for all.
    is_optional: bool = False

    @property
    def block(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.outputs,), jnp.float32)


@dataclass(frozen=True, kw_only=True)
class MatrixRecipe(Recipe):
    kernel: MatmulKernel

    @property
    def inputs(self) -> int:
        return self.sources[0].axes[1].local_size

    @property
    def block(self) -> jax.ShapeDtypeStruct:
        return self.kernel.packed_format(self.outputs, self.inputs)


@dataclass(frozen=True, kw_only=True)
class OrderRecipe(Recipe):
    """For each input that a device's matrix holds, its place among all the devices' activations."""

    activations: Axis

    @property
    def block(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.sources[0].axes[1].local_size,), jnp.int32)
