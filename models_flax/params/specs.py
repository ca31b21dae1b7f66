"""Parameter specs stand in for a model's arrays until they are loaded. See docs/model-code.md.

Each array is a stack, whose axis 0 runs over layers or over their experts, so that one loop body
serves them all. The devices' shards lie side by side on axis 1.
"""

from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jax_engine.models_flax.params.sharding import DEVICE_AXES, MODEL_AXIS, Axis
from jax_engine.pallas_kernels.matmul.interface import MatmulKernel

# A checkpoint may hold a matrix as [inputs, outputs], and a token table with spare rows.
Form = Literal["plain", "transposed", "table"]


@dataclass(frozen=True)
class Source:
    """The checkpoint's tensors (for vectors) or modules (for matrices) that fill a stack."""

    names: tuple[str, ...]
    axes: tuple[Axis, ...]
    form: Form = "plain"
    # With expert parallelism, device `d` holds names `d`, `d + ep_size`, and so on.
    ep_size: int = 1
    stored: tuple[int, ...] = ()  # The shape of a vector that the checkpoint has with more axes.

    def name_for(self, index: int, device: int) -> str:
        return self.names[index * self.ep_size + device % self.ep_size]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes)


@dataclass(frozen=True, kw_only=True)
class ParamSpec:
    """A stacked parameter. A device's block is its shards of the sources, concatenated."""

    sources: tuple[Source, ...]
    on_host: bool = False
    role: Literal["model", "drafter", "tower", "adapter"] = "model"

    @property
    def block(self) -> jax.ShapeDtypeStruct:
        raise NotImplementedError

    @property
    def stack_size(self) -> int:
        return len(self.sources[0].names) // self.sources[0].ep_size

    @property
    def names(self) -> list[str]:
        return [name for source in self.sources for name in source.names]

    @property
    def outputs(self) -> int:
        return sum(source.axes[0].shard_size for source in self.sources)

    @property
    def is_sharded(self) -> bool:
        return self.sources[0].ep_size > 1 or any(axis.shards for axis in self.sources[0].axes)

    @property
    def device_bytes(self) -> int:
        return self.stack_size * self.block.size * self.block.dtype.itemsize

    def num_shards(self, mesh: Mesh) -> int:
        """Devices whose places in the mesh are this far apart hold the same."""
        return max(self.sources[0].ep_size, mesh.shape[MODEL_AXIS]) if self.is_sharded else 1

    def abstract(self, mesh: Mesh) -> jax.ShapeDtypeStruct:
        (first, *rest), shards = self.block.shape, self.num_shards(mesh)
        shape = (self.stack_size, first * shards, *rest)
        axes = DEVICE_AXES if shards > mesh.shape[MODEL_AXIS] else MODEL_AXIS
        partition = PartitionSpec(None, axes) if self.is_sharded else PartitionSpec()
        memory_kind = "pinned_host" if self.on_host else None
        sharding = NamedSharding(mesh, partition, memory_kind=memory_kind)
        return jax.ShapeDtypeStruct(shape, self.block.dtype, sharding=sharding)


@dataclass(frozen=True, kw_only=True)
class VectorSpec(ParamSpec):
    """A stack of vectors. They are small, and stay in float32."""

    is_optional: bool = False  # Then it is zeros if absent, and a scalar is broadcast.

    @property
    def block(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.outputs,), jnp.float32)


@dataclass(frozen=True, kw_only=True)
class MatrixSpec(ParamSpec):
    """A stack of matrices, packed for their kernel."""

    kernel: MatmulKernel

    @property
    def inputs(self) -> int:
        return self.sources[0].axes[1].shard_size

    @property
    def block(self) -> jax.ShapeDtypeStruct:
        return self.kernel.packed_format(self.outputs, self.inputs)


@dataclass(frozen=True, kw_only=True)
class InputOrderSpec(ParamSpec):
    """The permutation of a quantized matrix's inputs, as for GPTQ's act-order."""

    activations: Axis  # It indexes these, gathered from all the devices.

    @property
    def block(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.sources[0].axes[1].shard_size,), jnp.int32)
