"""XLA's own matmul. Dense weights are laid out as the checkpoint has them."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jax_engine.pallas_kernels.matmul.interface import MatmulKernel
from jax_engine.pallas_kernels.matmul.quantization import TABLES, Quantization
from jax_engine.pallas_kernels.matmul.small_floats import e2m1_values, scale_words, signed
from jax_engine.pallas_kernels.numerics import as_float, ceil_div, einsum, pad_axis, round_up

_SUBLANES, _LANES = 8, 128


@dataclass(frozen=True, kw_only=True)
class XlaMatmul(MatmulKernel):
    """For accelerators, which fuse the choice of a dense matrix into the matmul."""

    piece_elements: int = 2**22  # Quantized weights are widened this many at a time.
    tile_rows: int = 128  # The most rows that meet one of several matrices at a time.

    @property
    def name(self) -> str:
        return "xla"

    def dequantized_bytes(self, rows: int, outputs: int, inputs: int) -> int:
        return 4 * self.piece_elements

    def packed_format(self, outputs: int, inputs: int) -> jax.ShapeDtypeStruct:
        if self.quantization is None:
            return jax.ShapeDtypeStruct((outputs, inputs), self._stored_dtype)
        panels, lines, width = self.quantization.panel_shape(outputs, inputs, _LANES)
        # Given a part of a tile, a TPU stores the array transposed and copies it back to use it.
        return jax.ShapeDtypeStruct((panels, round_up(lines, _SUBLANES), width), jnp.uint32)

    def matmul(
        self, x: jax.Array, stack: jax.Array, first: jax.Array, counts: jax.Array, outputs: int
    ) -> jax.Array:
        def multiply(rows: jax.Array, index: jax.Array) -> jax.Array:
            own = self._dense_matmul if self.quantization is None else self._quantized_matmul
            return own(rows, stack, index)[:, :outputs]

        if len(counts) == 1:
            return multiply(x, first)
        return _in_tiles(multiply, x, first, counts, outputs, min(self.tile_rows, len(x)))

    def take_rows(self, stack: jax.Array, ids: jax.Array, inputs: int) -> jax.Array:
        return jax.lax.bitcast_convert_type(stack[0, ids, :inputs], self.dtype).astype(jnp.float32)

    @property
    def _stored_dtype(self) -> np.dtype:
        return self.dtype

    @property
    def _operand_dtype(self) -> np.dtype:
        return self.dtype

    def _dense_matmul(self, x: jax.Array, stack: jax.Array, index: jax.Array) -> jax.Array:
        matrix = jax.lax.dynamic_index_in_dim(stack, index, keepdims=False)
        # A tuned kernel's weights may be padded, or in panels [panels, inputs, outputs].
        x = pad_axis(x, 1, matrix.shape[1]).astype(self.dtype)
        out = einsum("ri,oi->ro" if matrix.ndim == 2 else "ri,pio->rpo", x, matrix)
        # With a bias or an activation fused into it, a cuBLAS call would get a copy of the matrix.
        barrier = jax.lax.optimization_barrier
        out = jax.lax.platform_dependent(out, cuda=barrier, default=lambda x: x)
        return out.reshape(len(x), -1)

    def _quantized_matmul(self, x: jax.Array, stack: jax.Array, index: jax.Array) -> jax.Array:
        (rows, inputs), quantization = x.shape, self.quantization
        assert quantization is not None
        x = pad_axis(x, 1, quantization.depth(inputs)).astype(self._operand_dtype)

        def multiply(panels: jax.Array) -> jax.Array:
            weights = dequantize(quantization, panels, inputs).astype(x.dtype)
            return einsum("ri,pio->rpo", x, weights).reshape(rows, -1)

        most = self.piece_elements // (inputs * _LANES)
        return _in_pieces(multiply, stack, index, max(1, most), (rows, _LANES))


@dataclass(frozen=True, kw_only=True)
class SlicedXlaMatmul(XlaMatmul):
    """For a CPU without the C++ library.

    There XLA copies whatever it slices out of the stack, and widens a whole 16-bit float array to
    slice it. So the weights are stored as integers, and are sliced in pieces that fit the cache.
    """

    piece_elements: int = 2**18
    tile_rows: int = 16

    @property
    def _stored_dtype(self) -> np.dtype:
        return np.dtype(f"uint{8 * self.dtype.itemsize}")

    @property
    def _operand_dtype(self) -> np.dtype:
        return np.dtype(np.float32)

    def _dense_matmul(self, x: jax.Array, stack: jax.Array, index: jax.Array) -> jax.Array:
        def multiply(piece: jax.Array) -> jax.Array:
            weights = jax.lax.bitcast_convert_type(piece, self.dtype).astype(jnp.float32)
            return einsum("ri,oi->ro", x, weights)

        rows, inputs = x.shape
        return _in_pieces(multiply, stack, index, max(64, self.piece_elements // inputs), (rows, 1))


def dequantize(
    quantization: Quantization,
    panels: jax.Array,  # [panels, lines, width]
    inputs: int,
) -> jax.Array:  # [panels, depth, width] float32
    count, lines, width = panels.shape
    groups, bits = quantization.num_groups(inputs), quantization.bits
    shifts = np.arange(0, 32, bits, dtype=np.uint32).reshape(1, 1, -1, 1)
    packed = panels[:, : quantization.depth(inputs) // quantization.per_word, None]
    codes = (packed >> shifts & np.uint32((1 << bits) - 1)).reshape(count, groups, -1, width)
    words = group_words(quantization, panels[:, lines - quantization.group_lines(groups) :], groups)
    return scaled_values(quantization, codes, words[:, :, None]).reshape(count, -1, width)


def group_words(
    quantization: Quantization,
    lines: jax.Array,  # [panels, group_lines, width]
    groups: int,
) -> jax.Array:  # [panels, groups, width]
    if not quantization.has_factors:
        return lines
    places = jnp.arange(4, dtype=jnp.int32).reshape(1, 1, 4, 1)
    words = scale_words(quantization.scales, lines[:, :-1, None], places, lines[:, -1:, None])
    return words.reshape(len(lines), -1, lines.shape[2])[:, :groups]


def scaled_values(quantization: Quantization, codes: jax.Array, words: jax.Array) -> jax.Array:
    """The float32 weights, from uint32 codes and their groups' words, which broadcast together."""
    if quantization.zeros == "point":
        mask = np.uint32((1 << quantization.bits) - 1)
        zeros = (words & mask).astype(jnp.float32)
        return (codes.astype(jnp.float32) - zeros) * as_float(words & ~mask)
    if quantization.zeros == "offset":
        return _values(quantization, codes) * as_float(words >> 16 << 16) + as_float(words << 16)
    return _values(quantization, codes) * as_float(words)


def _values(quantization: Quantization, codes: jax.Array) -> jax.Array:
    if quantization.codes == "fp8":
        floats = jax.lax.bitcast_convert_type(codes.astype(jnp.uint8), jnp.float8_e4m3fn)
        return floats.astype(jnp.float32)
    if quantization.codes == "e2m1":
        return e2m1_values(signed(codes << 28))
    if table := TABLES.get(quantization.codes):
        # Selects, because a gather is slow on a TPU.
        choices = (jnp.full(codes.shape, value, jnp.float32) for value in table)
        return jax.lax.select_n(codes.astype(jnp.int32), *choices)
    return codes.astype(jnp.float32) - (1 << quantization.bits - 1)


def _in_pieces(
    multiply: Callable[[jax.Array], jax.Array],
    stack: jax.Array,  # [stack_size, parts, ...]
    index: jax.Array,
    most_parts: int,
    part_shape: tuple[int, int],  # What one part adds to the result.
) -> jax.Array:
    parts, (rows, part_width) = stack.shape[1], part_shape
    pieces = ceil_div(parts, most_parts)
    size = ceil_div(parts, pieces)

    def visit(number: jax.Array, out: jax.Array) -> jax.Array:
        start = jnp.minimum(number * size, parts - size)
        starts = [index, start, *[jnp.int32(0)] * (stack.ndim - 2)]
        piece = jax.lax.dynamic_slice(stack, starts, (1, size, *stack.shape[2:]))[0]
        return jax.lax.dynamic_update_slice_in_dim(out, multiply(piece), start * part_width, axis=1)

    empty = jnp.zeros((rows, parts * part_width), jnp.float32)
    return jax.lax.fori_loop(np.int32(0), np.int32(pieces), visit, empty)


def _in_tiles(
    multiply: Callable[[jax.Array, jax.Array], jax.Array],
    x: jax.Array,  # [rows, inputs]
    first: jax.Array,
    counts: jax.Array,  # [matrices]
    outputs: int,
    tile_rows: int,
) -> jax.Array:  # [rows, outputs]
    """Visits only the matrices that have rows, which `ragged_dot` does not on every back end."""
    row_ends, tiles = jnp.cumsum(counts), -(-counts // tile_rows)
    tile_ends = jnp.cumsum(tiles)

    def visit(tile: jax.Array, out: jax.Array) -> jax.Array:
        matrix = (tile >= tile_ends).sum(dtype=jnp.int32)
        begin = row_ends[matrix] - counts[matrix]
        begin += (tile - tile_ends[matrix] + tiles[matrix]) * tile_rows
        start = jnp.minimum(begin, len(x) - tile_rows)
        result = multiply(jax.lax.dynamic_slice_in_dim(x, start, tile_rows), first + matrix)
        rows = start + jnp.arange(tile_rows)[:, None]
        earlier = jax.lax.dynamic_slice_in_dim(out, start, tile_rows)
        result = jnp.where((rows >= begin) & (rows < row_ends[matrix]), result, earlier)
        return jax.lax.dynamic_update_slice_in_dim(out, result, start, axis=0)

    return jax.lax.fori_loop(0, tile_ends[-1], visit, jnp.zeros((len(x), outputs), jnp.float32))
