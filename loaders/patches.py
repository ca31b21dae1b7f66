"""Makes the changes that new tensors bring to one device's stack of a recipe."""

import functools
from collections.abc import Iterator
from concurrent.futures import Executor
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_engine.loaders import blocks
from jax_engine.loaders.checkpoint import Contents
from jax_engine.loaders.matrices import DenseMatrix
from jax_engine.models_flax.recipes import MatrixRecipe, OrderRecipe, Recipe, Source
from jax_engine.pallas_kernels.matmul.interface import PIECE_MULTIPLE, MatmulKernel


class Patch(NamedTuple):
    """Where `mask` is set, `part` replaces `stack[entry, start : start + len(part)]`."""

    entry: int
    start: int
    part: np.ndarray | jax.Array
    mask: np.ndarray  # Fused projections share panels, and one may be replaced without the rest.


def find_patches(
    recipe: Recipe, contents: Contents, number: int, device: jax.Device, threads: Executor
) -> Iterator[Patch]:
    """`number` is the place of `device` in the mesh. One tensor's share is made at a time."""
    for entry in range(recipe.entries):
        rows = range(0)
        for source in recipe.sources:
            rows = range(rows.stop, rows.stop + source.axes[0].local_size)
            if (name := source.name_for(entry, number)) not in contents.names:
                continue
            own = contents.only(name)
            if isinstance(recipe, OrderRecipe):
                yield Patch(entry, 0, blocks.order(recipe, own, entry, number), np.array(True))
            elif (part := _share_on_device(source, own, name, number)) is not None:
                yield _device_patch(recipe, entry, rows, jax.device_put(part, device))
            elif isinstance(recipe, MatrixRecipe):
                pieces = blocks.pieces_of(recipe.outputs, recipe.inputs)
                met = [each for each in pieces if each.start < rows.stop and rows.start < each.stop]
                pack = functools.partial(blocks.packed_rows, recipe, own, entry, number)
                for piece, packed in zip(met, threads.map(pack, met), strict=True):
                    yield _patch(recipe, entry, rows, piece.start, packed)
            else:
                yield _patch(recipe, entry, rows, 0, blocks.vector(recipe, own, entry, number))


def _share_on_device(source: Source, own: Contents, name: str, number: int) -> jax.Array | None:
    """None if it has to pass through the host, as a matrix that is quantized there does."""
    shares = [axis.share(number) for axis in source.axes]
    index = [slice(share.start, share.stop) for share in shares]
    matrix, vector = own.matrices.get(name), own.vectors.get(name)
    if not all(shares):
        return None
    if isinstance(matrix, DenseMatrix) and matrix.tensor.is_on_device:
        return matrix.part(*index)
    if vector is not None and vector.is_on_device and vector.shape == source.shape:
        return vector.part(*index)
    return None


def _device_patch(recipe: Recipe, entry: int, rows: range, part: jax.Array) -> Patch:
    if not isinstance(recipe, MatrixRecipe):
        padded = jnp.pad(part.astype(jnp.float32), (0, len(rows) - len(part)))
        return Patch(entry, rows.start, padded, np.array(True))
    first = rows.start // PIECE_MULTIPLE * PIECE_MULTIPLE
    packed = _pack(recipe.kernel, part, rows.start - first, (rows.stop - first, recipe.inputs))
    return _patch(recipe, entry, rows, first, packed)


@functools.partial(jax.jit, static_argnums=(0, 2, 3))
def _pack(kernel: MatmulKernel, part: jax.Array, above: int, shape: tuple[int, int]) -> jax.Array:
    widths = [(above, shape[0] - above - len(part)), (0, shape[1] - part.shape[1])]
    return kernel.pack_on_device(jnp.pad(part, widths))


def _patch(
    recipe: Recipe, entry: int, rows: range, first: int, part: np.ndarray | jax.Array
) -> Patch:
    """`part` holds the outputs from `first` on, packed."""
    start, outputs = first, first + np.arange(len(part))
    if isinstance(recipe, MatrixRecipe):
        start = recipe.kernel.packed_format(first, recipe.inputs).shape[0]
        outputs = first + recipe.kernel.output_numbers(part.shape, recipe.inputs)
    return Patch(entry, start, part, (rows.start <= outputs) & (outputs < rows.stop))
