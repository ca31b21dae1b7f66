"""Makes the changes that new tensors bring to one device's shard of a stacked parameter."""

import functools
from collections.abc import Iterator
from concurrent.futures import Executor
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_engine.loaders.checkpoint import Contents
from jax_engine.loaders.matrices import DenseMatrix
from jax_engine.loaders.placement import blocks
from jax_engine.models_flax.params.specs import InputOrderSpec, MatrixSpec, ParamSpec, Source
from jax_engine.pallas_kernels.matmul.interface import PIECE_MULTIPLE, MatmulKernel


class Patch(NamedTuple):
    """Where `mask` is set, `part` replaces `stack[index, start : start + len(part)]`."""

    index: int
    start: int
    part: np.ndarray | jax.Array
    mask: np.ndarray  # Fused projections share panels, and one may be replaced without the rest.


def find_patches(
    param: ParamSpec, contents: Contents, number: int, device: jax.Device, threads: Executor
) -> Iterator[Patch]:
    """`number` is the place of `device` in the mesh. One tensor's shard is made at a time."""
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
