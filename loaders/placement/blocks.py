"""Makes one device's shard of one layer or expert of a `ParamSpec`, on the host."""

import functools
from collections.abc import Callable, Iterator

import numpy as np

from jax_engine.loaders.checkpoint import Contents
from jax_engine.models_flax.params.specs import InputOrderSpec, MatrixSpec, ParamSpec
from jax_engine.pallas_kernels.matmul.interface import PIECE_MULTIPLE
from jax_engine.pallas_kernels.matmul.quantization import CodedMatrix
from jax_engine.pallas_kernels.numerics import pad_to

# A matrix is read and packed about this many weights at a time, which bounds the memory it takes.
PIECE_WEIGHTS = 2**21


def pieces_of(outputs: int, inputs: int) -> Iterator[slice]:
    step = max(1, PIECE_WEIGHTS // (inputs * PIECE_MULTIPLE)) * PIECE_MULTIPLE
    return (slice(start, min(start + step, outputs)) for start in range(0, outputs, step))


def fill_tasks(
    param: ParamSpec, contents: Contents, index: int, device: int, block: np.ndarray
) -> Iterator[Callable[[], int]]:
    """Tasks that fill `block`, in any order. Each returns how many bytes it wrote."""

    def write(start: int, make: Callable[[], np.ndarray]) -> int:
        part = make()
        block[start : start + len(part)] = part
        return block[start : start + len(part)].nbytes

    if isinstance(param, MatrixSpec):
        for rows in pieces_of(param.outputs, param.inputs):
            start = param.kernel.packed_format(rows.start, param.inputs).shape[0]
            make = functools.partial(packed_rows, param, contents, index, device, rows)
            yield functools.partial(write, start, make)
    elif isinstance(param, InputOrderSpec):
        yield lambda: write(0, lambda: order(param, contents, index, device))
    else:
        yield lambda: write(0, lambda: vector(param, contents, index, device))


def vector(param: ParamSpec, contents: Contents, index: int, device: int) -> np.ndarray:
    parts = []
    for source in param.sources:
        [axis], tensor = source.axes, contents.vectors.get(source.name_for(index, device))
        whole = np.broadcast_to(0 if tensor is None else tensor[()].ravel(), axis.size)
        shard = axis.shard(device)
        own = whole[shard.start : shard.stop].astype(np.float32)
        parts.append(pad_to(own, axis.shard_size))
    return np.concatenate(parts)


def order(param: InputOrderSpec, contents: Contents, index: int, device: int) -> np.ndarray:
    [source], given = param.sources, param.activations
    places = np.empty(given.size, np.int32)
    shards = given.shards or (range(given.size),)
    for number, shard in enumerate(shards):
        places[shard.start : shard.stop] = number * given.shard_size + np.arange(len(shard))
    sorting = contents.matrices[source.name_for(index, device)].order()
    held = source.axes[1].shard(device)
    own = (places if sorting is None else places[sorting])[held.start : held.stop]
    nowhere = len(shards) * given.shard_size
    return np.pad(own, (0, source.axes[1].shard_size - len(own)), constant_values=nowhere)


def packed_rows(
    param: MatrixSpec, contents: Contents, index: int, device: int, rows: slice
) -> np.ndarray:
    """`rows` counts through the device's padded shards of all the sources. Absent ones are zero."""
    parts: list[tuple[np.ndarray, ...]] = []
    layout, inputs, first = param.kernel.quantization, param.inputs, 0
    widths = [inputs] if layout is None else [inputs, layout.num_groups(inputs)]
    dtypes = [param.kernel.dtype.name] if layout is None else ["uint8", "uint32"]
    if layout and layout.has_factors:
        widths, dtypes = [*widths, 1], ["uint8", "uint8", "float32"]
    for source in param.sources:
        size = source.axes[0].shard_size
        start, stop = (min(max(edge - first, 0), size) for edge in (rows.start, rows.stop))
        first += size
        own, columns = source.axes[0].shard(device)[start:stop], source.axes[1].shard(device)
        arrays: tuple[np.ndarray, ...] = tuple(np.zeros((0, 0), dtype) for dtype in dtypes)
        if own and columns and (matrix := contents.matrices.get(source.name_for(index, device))):
            read = matrix.read(slice(own.start, own.stop), slice(columns.start, columns.stop))
            stored = read[: len(dtypes)] if isinstance(read, CodedMatrix) else (read,)
            arrays = tuple(map(np.asarray, stored, dtypes))
        if start < stop:
            pairs = zip(arrays, widths, strict=True)
            parts.append(tuple(pad_to(array, stop - start, width) for array, width in pairs))
    joined = parts[0] if len(parts) == 1 else tuple(map(np.concatenate, zip(*parts, strict=True)))
    return param.kernel.pack(joined[0] if layout is None else CodedMatrix(*joined))
