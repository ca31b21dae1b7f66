"""Weights, and the recipes that stand in for them until they are loaded.

Each weight is a stack with one entry for each layer, so that one loop body serves all layers.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jax_engine.models_flax.sharding import MESH_AXIS, Axis
from jax_engine.pallas_kernels.matmul.interface import MatmulKernel


@dataclass(frozen=True)
class Source:
    """A tensor of the checkpoint. Its name may hold `{layer}`."""

    name: str
    axes: tuple[Axis, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes)


@dataclass(frozen=True)
class Recipe:
    """How to make one array of the model.

    For each layer and device: take that device's share of each source, join the shares on their
    first axis, and `pack` the result into a block. Devices' blocks lie side by side on axis 1.
    """

    sources: tuple[Source, ...]
    layers: int
    block: jax.ShapeDtypeStruct
    pack: Callable[[np.ndarray], np.ndarray]

    @property
    def is_sharded(self) -> bool:
        return any(axis.shares for axis in self.sources[0].axes)

    @property
    def partition(self) -> PartitionSpec:
        return PartitionSpec(None, MESH_AXIS) if self.is_sharded else PartitionSpec()

    @property
    def device_bytes(self) -> int:
        return self.layers * self.block.size * self.block.dtype.itemsize

    def abstract(self, mesh: Mesh) -> jax.ShapeDtypeStruct:
        first, *rest = self.block.shape
        shape = (self.layers, first * (mesh.size if self.is_sharded else 1), *rest)
        sharding = NamedSharding(mesh, self.partition)
        return jax.ShapeDtypeStruct(shape, self.block.dtype, sharding=sharding)


class DenseWeight(nnx.Module):
    """Unquantized matrices [outputs, inputs], in their kernel's layout."""

    def __init__(self, sources: tuple[Source, ...], layers: int, kernel: MatmulKernel) -> None:
        self.outputs = sum(source.axes[0].local_size for source in sources)
        self.inputs = sources[0].axes[1].local_size
        self.kernel = kernel
        block = kernel.packed_format(self.outputs, self.inputs)
        self.stack: nnx.Param[Any] = nnx.Param(Recipe(sources, layers, block, kernel.pack))

    def matmul(
        self,
        x: jax.Array,  # [rows, inputs]
        layer: jax.Array,  # []
        live_rows: jax.Array,  # []
    ) -> jax.Array:  # [rows, outputs]
        return self.kernel.matmul(x, self.stack.get_value(), layer, live_rows, self.outputs)

    def take_rows(self, ids: jax.Array) -> jax.Array:
        """Rows `ids` [n] of a stack of one."""
        return self.kernel.take_rows(self.stack.get_value(), ids, self.inputs)


class Vector(nnx.Module):
    """A norm's scale or a bias. These are small, and stay in float32."""

    def __init__(self, sources: tuple[Source, ...], layers: int) -> None:
        size = sum(source.axes[0].local_size for source in sources)
        block = jax.ShapeDtypeStruct((size,), jnp.float32)
        self.stack: nnx.Param[Any] = nnx.Param(Recipe(sources, layers, block, np.asarray))

    def __call__(self, layer: jax.Array) -> jax.Array:  # [1, size]
        return jax.lax.dynamic_slice_in_dim(self.stack.get_value(), layer, 1)
