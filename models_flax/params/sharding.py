"""How a model's logical axes are divided among the devices of a mesh.

The step runs under `shard_map`, so modules see one device's shard. Every shard of an axis is a
contiguous range of the checkpoint's, padded with zeros to a common size.
"""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import jax

from jax_engine.pallas_kernels.numerics import ceil_div, round_up

DATA_AXIS, MODEL_AXIS = "data", "model"
DEVICE_AXES = DATA_AXIS, MODEL_AXIS


@dataclass(frozen=True)
class Axis:
    """One axis of a parameter, and each device's shard of it."""

    size: int  # In the checkpoint.
    shards: tuple[range, ...] = ()  # For each device; empty if every device has it all.

    @classmethod
    def split(cls, size: int, devices: int, multiple: int = 1) -> "Axis":
        step = round_up(ceil_div(size, devices), multiple)
        edges = [min(device * step, size) for device in range(devices + 1)]
        return cls(size, tuple(map(range, edges, edges[1:])))

    @property
    def shard_size(self) -> int:
        return max(map(len, self.shards), default=self.size)

    def shard(self, device: int) -> range:
        """`device` counts through the whole mesh, whose last axis is the model's."""
        return self.shards[device % len(self.shards)] if self.shards else range(self.size)

    def scaled(self, factor: int) -> "Axis":
        shards = tuple(range(shard.start * factor, shard.stop * factor) for shard in self.shards)
        return Axis(self.size * factor, shards)

    def cuts_groups_of(self, size: int) -> bool:
        return size < self.size and any(shard.start % size for shard in self.shards if shard)


@dataclass(frozen=True)
class AllReduce:
    """Sums a float32 array over the devices."""

    dtype: str = "float32"  # In which they send it.
    is_ordered: bool = False  # A ring's order depends on where in the array a value is.

    def __call__(self, x: jax.Array) -> jax.Array:
        if self.is_ordered:
            parts = jax.lax.all_gather(x.astype(self.dtype), MODEL_AXIS).astype(x.dtype)
            return functools.reduce(operator.add, parts)
        return jax.lax.psum(x.astype(self.dtype), MODEL_AXIS).astype(x.dtype)


def all_gather(x: jax.Array) -> jax.Array:  # [rows, width] -> [rows, devices * width]
    def side_by_side(x: jax.Array) -> jax.Array:
        return jax.lax.all_gather(x, MODEL_AXIS, axis=1, tiled=True)

    def stacked(x: jax.Array) -> jax.Array:
        return jax.lax.all_gather(x, MODEL_AXIS).swapaxes(0, 1).reshape(len(x), -1)

    # NCCL gathers on the first axis. To suit it, XLA would transpose all that uses the result.
    return jax.lax.platform_dependent(x, cuda=stacked, default=side_by_side)


def end_to_end(axes: Sequence[Axis]) -> list[Axis]:
    """The same split axes, as ranges of one axis that holds them all."""
    total, start, placed = sum(axis.size for axis in axes), 0, []
    for axis in axes:
        shards = tuple(range(start + shard.start, start + shard.stop) for shard in axis.shards)
        placed.append(Axis(total, shards))
        start += axis.size
    return placed


def split_heads(heads: int, kv_heads: int, devices: int) -> tuple[Axis, Axis]:
    """Keeps each query head on a device that has its KV head."""
    group, copies = heads // kv_heads, devices // kv_heads
    if copies <= 1:
        kv_axis = Axis.split(kv_heads, devices)
        return kv_axis.scaled(group), kv_axis
    # Devices to spare: each KV head is replicated, and its copies divide its query heads.
    pairs = [(head, part) for head in range(kv_heads) for part in Axis.split(group, copies).shards]
    idle = (range(0),) * (devices - len(pairs))
    queries = tuple(range(head * group + p.start, head * group + p.stop) for head, p in pairs)
    keys = tuple(range(head, head + 1) for head, _ in pairs)
    return Axis(heads, queries + idle), Axis(kv_heads, keys + idle)
