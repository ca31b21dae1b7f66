"""The arithmetic of the TPU kernel: folds one block of keys and values into a running softmax."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas import tpu as pltpu

from jax_engine.pallas_kernels.attention.interface import AttentionKernel
from jax_engine.pallas_kernels.numerics import precision_for
from jax_engine.pallas_kernels.tpu_generations import LANES, Ref


class Span(NamedTuple):
    """The part of one sequence that a block of rows needs."""

    seq: jax.Array
    begin: jax.Array  # The first position that any of its rows sees.
    tail: jax.Array  # Blocks that start before this are large.
    end: jax.Array
    window: jax.Array
    positions: jax.Array | None  # [rows, 1]. None if every row sees all of it.
    owns_row: jax.Array  # [rows, 1]


class Softmax(NamedTuple):
    """The state of an online softmax, as in FlashAttention."""

    top: Ref  # [heads, rows, LANES]: the largest score so far, in every lane
    total: Ref  # [heads, rows, LANES]: to be summed over the lanes
    weighted: Ref  # [heads, rows, width]

    def clear(self) -> None:
        self.top[...] = jnp.full_like(self.top, -1e30)
        self.total[...] = jnp.zeros_like(self.total)
        self.weighted[...] = jnp.zeros_like(self.weighted)

    def result(self, head: int) -> jax.Array:  # [rows, width]
        return self.weighted[head] / self.total[head].sum(axis=1, keepdims=True)


def add_block(
    queries: Ref,  # [heads, rows, width]
    kv: Ref,  # [heads, columns, size, LANES]
    scales: Ref | None,  # [heads, keys and values, size]
    softmax: Softmax,
    span: Span | None,  # None if every row sees all of the block.
    start: jax.Array,  # The block's first position.
    settings: AttentionKernel,
) -> None:
    (heads, _, width), size, dtype = queries.shape, kv.shape[2], queries.dtype
    own_columns = width // LANES  # Of a key, or of a value.
    if span:
        columns = jax.lax.broadcasted_iota(jnp.int32, (1, size), 1)
        is_used = is_visible = _is_within(start + columns, span.begin, span.end)  # By any row.
        if span.positions is not None:
            newest = span.positions - start
            is_visible = (columns <= newest) & (columns > newest - span.window)  # [rows, size]
        used_bits = _bits_of_rows(span.begin - start, span.end - start, size, kv.dtype)
    # The scale goes into the exponent's own multiplication.
    gain = (settings.soft_cap or settings.scale) * math.log2(math.e)

    def join(parts: list[jax.Array]) -> jax.Array:
        entries = jnp.concatenate(parts, axis=1)
        return entries if entries.dtype == dtype else entries.astype(jnp.float32).astype(dtype)

    def matmul(left: jax.Array, right: jax.Array, right_axis: int) -> jax.Array:
        axes = (((1,), (right_axis,)), ((), ()))
        return jax.lax.dot_general(left, right, axes, precision_for(dtype), jnp.float32)

    def score(head: int) -> jax.Array:
        # When a key and a value share a tile, both slices are that tile: the queries are zero in
        # the value's lanes, and the caller drops the key's lanes from the output.
        scores = matmul(queries[head], join([kv[head, i] for i in range(own_columns)]), 1)
        if scales is not None:
            scores *= jax.lax.bitcast_convert_type(scales[head], jnp.float32)[:1]
        if settings.soft_cap is not None:
            scores = jnp.tanh(scores * (settings.scale / settings.soft_cap))
        return jnp.where(is_visible, scores, -jnp.inf) if span else scores

    def weigh(head: int, scores: jax.Array) -> tuple[jax.Array, jax.Array]:
        old_top = softmax.top[head]
        top = jnp.maximum(old_top, scores.max(axis=1, keepdims=True))
        weights = jnp.exp2((scores - _widen(top, size)) * gain)
        shrink = jnp.exp2((old_top - top) * gain)
        softmax.top[head] = top
        softmax.total[head] = shrink * softmax.total[head] + _fold(weights)
        if scales is not None:
            value_scales = jax.lax.bitcast_convert_type(scales[head], jnp.float32)[1:]
            weights *= jnp.where(is_used, value_scales, 0) if span else value_scales
        return weights.astype(dtype), shrink

    # Stage by stage, so that the matrix unit has another head's work while one's softmax runs.
    all_scores = [score(head) for head in range(heads)]
    for head, (weights, shrink) in enumerate([weigh(*each) for each in enumerate(all_scores)]):
        values = [kv[head, i] for i in range(kv.shape[1])[-own_columns:]]
        if span:  # A weight of zero does not hide a NaN in a page's tail or in a stale buffer.
            words = (pltpu.bitcast(each, jnp.int32) & used_bits for each in values)
            values = [pltpu.bitcast(each, kv.dtype) for each in words]
        added = matmul(weights, join(values), 0)
        softmax.weighted[head] = _widen(shrink, width) * softmax.weighted[head] + added


def _fold(weights: jax.Array) -> jax.Array:
    """To [rows, LANES] with the same sums. Adding whole tiles is cheaper than crossing lanes."""
    if weights.shape[1] % LANES:
        return weights.sum(axis=1, keepdims=True) / LANES
    first, *rest = (weights[:, lane : lane + LANES] for lane in range(0, weights.shape[1], LANES))
    return sum(rest, first)


def _is_within(values: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
    return (values >= low) & (values < high)


def _widen(column: jax.Array, lanes: int) -> jax.Array:
    """From [rows, LANES], equal along each row, to what broadcasts against [rows, lanes]."""
    return column[:, :1] if lanes % LANES else jnp.concatenate([column] * (lanes // LANES), axis=1)


def _bits_of_rows(low: jax.Array, high: jax.Array, rows: int, dtype: jnp.dtype) -> jax.Array:
    """Ones in rows `low` to `high` of [rows, LANES], as the 32-bit words that pack its rows."""
    packing = 4 // dtype.itemsize
    firsts = packing * jax.lax.broadcasted_iota(jnp.int32, (rows // packing, LANES), 0)
    words = jnp.zeros_like(firsts)
    for row in range(packing):
        ones = (1 << 32 // packing) - 1 << 32 // packing * row
        signed = ones - (ones >> 31 << 32)
        words |= jnp.where(_is_within(firsts, low - row, high - row), signed, 0)
    return words
