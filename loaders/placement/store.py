"""A model's arrays, which can be changed in place, moved to the host, or dropped."""

import ctypes
import functools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from contextlib import AbstractContextManager
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jax_engine.loaders.checkpoint import Contents
from jax_engine.loaders.matrices import DenseMatrix
from jax_engine.loaders.placement import blocks, placer
from jax_engine.models_flax.decoder import Decoder
from jax_engine.models_flax.params.specs import (
    InputOrderSpec,
    MatrixSpec,
    ParamSpec,
    Source,
    VectorSpec,
)
from jax_engine.pallas_kernels.matmul.interface import PIECE_MULTIPLE, MatmulKernel

# One device's stack: where it is used, or waiting on the host, or dropped.
Shard = jax.Array | np.ndarray | None
# Explains running out of memory. It takes a parameter and the bytes placed before it.
Guard = Callable[[ParamSpec, int], AbstractContextManager[None]]


class Patch(NamedTuple):
    """Where `mask` is set, `part` replaces `stack[position, start : start + len(part)]`."""

    position: int
    start: int
    part: np.ndarray | jax.Array
    mask: np.ndarray  # Fused projections share panels, and one may be replaced without the rest.


class WeightStore:
    """Owns this host's weights. No step may run between a change and the next call of `model`."""

    def __init__(self, model: Decoder, arrays: list[jax.Array], mesh: Mesh, guard: Guard) -> None:
        self._specs, self._structure = jax.tree.flatten(model)
        self._stacks: list[jax.Array | list[Shard]] = list(arrays)
        self._mesh, self._guard, local = mesh, guard, set(mesh.local_devices)
        self._places = [
            (n, device) for n, device in enumerate(mesh.devices.flat) if device in local
        ]

    def model(self) -> Decoder:
        """Puts whatever waits on the host in its place."""
        for index, param in enumerate(self._specs):
            if isinstance(shards := self._stacks[index], list):
                with self._guarded(index):
                    for number, (_, device) in enumerate(self._places):
                        if isinstance(shard := shards[number], np.ndarray):
                            shards[number] = placer.put(param, shard, device)
                self._stacks[index] = placer.join(param, self._mesh, shards)
        return jax.tree.unflatten(self._structure, self._stacks)

    def write(self, contents: Contents) -> None:
        with placer.reading_threads() as threads:
            for index, param in enumerate(self._specs):
                if contents.names.isdisjoint(param.names):
                    continue
                shards = self._shards(index)
                with self._guarded(index):
                    for number, (place, device) in enumerate(self._places):
                        shard = place % param.num_shards(self._mesh)
                        patches = _find_patches(param, contents, shard, device, threads)
                        _apply(patches, param, shards, number, device)

    def write_adapter(self, slot: int, parts: list[np.ndarray] | None) -> None:
        """Takes a `PackedAdapter`'s parts, or None for zeros."""
        indices = [index for index, param in enumerate(self._specs) if param.role == "adapter"]
        for order, index in enumerate(indices):
            param, shards, part = (
                self._specs[index],
                self._shards(index),
                parts[order] if parts else None,
            )
            layers = len(set(param.sources[0].names))
            rows = np.arange(slot, param.stack_size, param.stack_size // layers, dtype=np.int32)
            for number, (place, device) in enumerate(self._places):
                shape, dtype = (layers, *param.block.shape), param.block.dtype
                if part is None:
                    own = np.zeros(shape, dtype)
                else:
                    own = part[place % len(part)].view(dtype).reshape(shape)
                if placer.adopts_host_arrays(device):
                    _memory_of(shards[number])[rows] = own
                else:
                    shards[number] = _write_rows(shards[number], rows, own)

    def lost_names(self) -> set[str]:
        """Those of which a shard has been dropped, or was donated to a write that failed."""
        return {
            name
            for param, shards in zip(self._specs, self._stacks, strict=True)
            if isinstance(shards, list) and any(map(_is_lost, shards))
            for name in param.names
        }

    def leave_devices(self, *, keep: bool) -> None:
        for index, param in enumerate(self._specs):
            # A trainer of text has no drafter, tower, adapters or scales of an FP8 KV cache.
            is_scale = isinstance(param, VectorSpec) and param.is_optional
            is_kept = keep or is_scale or param.role != "model"
            if is_kept and param.on_host:
                continue
            shards = self._shards(index)
            for number, shard in enumerate(shards):
                if not is_kept or _is_lost(shard):
                    shards[number] = None
                elif isinstance(shard, jax.Array):
                    shards[number] = _copy_on_host(shard)
                _delete(shard)

    def free(self) -> None:
        for array in jax.tree.leaves(self._stacks):
            _delete(array)
        self._stacks = []

    def _shards(self, index: int) -> list[Shard]:
        if isinstance(stack := self._stacks[index], list):
            return stack
        by_device = {shard.device: shard.data for shard in stack.addressable_shards}
        shards: list[Shard] = [by_device[device] for _, device in self._places]
        self._stacks[index] = shards
        return shards

    def _guarded(self, index: int) -> AbstractContextManager[None]:
        placed = sum(each.device_bytes for each in self._specs[:index] if not each.on_host)
        return self._guard(self._specs[index], placed)


def _find_patches(
    param: ParamSpec, contents: Contents, number: int, device: jax.Device, threads: Executor
) -> Iterator[Patch]:
    """`number` is that of the shard which `device` holds. One tensor's shard is made at a time."""
    for index in range(param.stack_size):
        rows = range(0)
        for source in param.sources:
            rows = range(rows.stop, rows.stop + source.axes[0].shard_size)
            if (name := source.name_for(index, number)) not in contents.names:
                continue
            own = contents.only(name)
            if isinstance(param, InputOrderSpec):
                yield Patch(index, 0, blocks.order(param, own, index, number), np.array(True))
            elif (part := _shard_on_device(source, own, name, number)) is not None:
                yield _device_patch(param, index, rows, jax.device_put(part, device))
            elif isinstance(param, MatrixSpec):
                pieces = blocks.pieces_of(param.outputs, param.inputs)
                met = [each for each in pieces if each.start < rows.stop and rows.start < each.stop]
                pack = functools.partial(blocks.packed_rows, param, own, index, number)
                for piece, packed in zip(met, threads.map(pack, met), strict=True):
                    yield _patch(param, index, rows, piece.start, packed)
            else:
                yield _patch(param, index, rows, 0, blocks.vector(param, own, index, number))


def _shard_on_device(source: Source, own: Contents, name: str, number: int) -> jax.Array | None:
    """None if it has to pass through the host, as a matrix that is quantized there does."""
    shards = [axis.shard(number) for axis in source.axes]
    slices = [slice(shard.start, shard.stop) for shard in shards]
    matrix, vector = own.matrices.get(name), own.vectors.get(name)
    if not all(shards):
        return None
    if isinstance(matrix, DenseMatrix) and matrix.tensor.is_on_device:
        return matrix.part(*slices)
    if vector is not None and vector.is_on_device and vector.shape == source.shape:
        return vector.part(*slices)
    return None


def _device_patch(param: ParamSpec, index: int, rows: range, part: jax.Array) -> Patch:
    if not isinstance(param, MatrixSpec):
        padded = jnp.pad(part.astype(jnp.float32), (0, len(rows) - len(part)))
        return Patch(index, rows.start, padded, np.array(True))
    first = rows.start // PIECE_MULTIPLE * PIECE_MULTIPLE
    packed = _pack(param.kernel, part, rows.start - first, (rows.stop - first, param.inputs))
    return _patch(param, index, rows, first, packed)


@functools.partial(jax.jit, static_argnums=(0, 2, 3))
def _pack(kernel: MatmulKernel, part: jax.Array, above: int, shape: tuple[int, int]) -> jax.Array:
    widths = [(above, shape[0] - above - len(part)), (0, shape[1] - part.shape[1])]
    return kernel.pack_dense(jnp.pad(part, widths))


def _patch(
    param: ParamSpec, index: int, rows: range, first: int, part: np.ndarray | jax.Array
) -> Patch:
    """`part` holds the outputs from `first` on, packed."""
    start, outputs = first, first + np.arange(len(part))
    if isinstance(param, MatrixSpec):
        start = param.kernel.packed_format(first, param.inputs).shape[0]
        outputs = first + param.kernel.output_numbers(part.shape, param.inputs)
    return Patch(index, start, part, (rows.start <= outputs) & (outputs < rows.stop))


def _apply(
    patches: Iterable[Patch], param: ParamSpec, shards: list[Shard], number: int, device: jax.Device
) -> None:
    is_cpu, shard = placer.adopts_host_arrays(device), shards[number]
    if _is_lost(shard):
        if is_cpu or param.on_host:
            shape = param.stack_size, *param.block.shape
            shard = shards[number] = placer.aligned_empty(shape, param.block.dtype)
            shard.fill(0)
        else:
            shards[number] = placer.zeros(param, device)
    elif isinstance(shard, jax.Array) and param.on_host and not is_cpu:
        shards[number] = _copy_on_host(shard)
        shard.delete()

    for index, start, part, mask in patches:
        shard = shards[number]
        if isinstance(shard, jax.Array) and not is_cpu:
            # Waiting bounds the memory in flight, and lets the caller delete its own arrays.
            written = _write(shard, part, mask, np.int32(index), np.int32(start))
            shards[number] = written.block_until_ready()
        else:
            stack = shard if isinstance(shard, np.ndarray) else _memory_of(shard)
            np.copyto(stack[index, start : start + len(part)], part, where=bool(mask.all()) or mask)


@functools.partial(jax.jit, donate_argnums=0)
def _write(
    stack: jax.Array, part: jax.Array, mask: jax.Array, index: jax.Array, start: jax.Array
) -> jax.Array:
    corner = [index, start, *[jnp.int32(0)] * (part.ndim - 1)]
    old = jax.lax.dynamic_slice(stack, corner, (1, *part.shape))
    return jax.lax.dynamic_update_slice(stack, jnp.where(mask, part, old), corner)


@functools.partial(jax.jit, donate_argnums=0)
def _write_rows(stack: jax.Array, rows: jax.Array, part: jax.Array) -> jax.Array:
    return stack.at[rows].set(part)


def _memory_of(shard: Shard) -> np.ndarray:
    """A CPU's array, writable. XLA would copy all of a stack that it has adopted to change it."""
    assert isinstance(shard, jax.Array)
    memory = (ctypes.c_uint8 * shard.nbytes).from_address(shard.unsafe_buffer_pointer())
    return np.frombuffer(memoryview(memory), shard.dtype).reshape(shard.shape)


def _copy_on_host(shard: jax.Array) -> np.ndarray:
    copy = placer.aligned_empty(shard.shape, shard.dtype)
    copy[...] = shard
    return copy


def _is_lost(shard: Shard) -> bool:
    return shard is None or (isinstance(shard, jax.Array) and shard.is_deleted())


def _delete(shard: Shard) -> None:
    if isinstance(shard, jax.Array):
        shard.delete()
