"""The Pallas TPU kernel of ragged paged attention.

One grid step takes a block of consecutive tokens and a block of KV heads. For each sequence with
tokens in the block, it streams that sequence's pages from HBM through two buffers, one filling
while the other is used, and keeps a running softmax.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jax_engine.pallas_kernels.numerics import precision_for

LANES = 128

# An array or an allocation outside the kernel, and a reference to it inside.
Ref: TypeAlias = Any


@dataclass(frozen=True)
class BlockShape:
    heads: int
    tokens: int
    group: int  # Query heads for each KV head.
    pages: int

    @property
    def rows(self) -> int:
        return self.tokens * self.group


class Scalars(NamedTuple):
    layer: Ref  # [1]
    window: Ref  # [1]
    first_seqs: Ref  # [token blocks]
    end_seqs: Ref  # [token blocks]
    query_starts: Ref  # [seqs + 1]
    kv_lens: Ref  # [seqs]
    page_table: Ref  # [seqs * pages_per_seq]


class Scratch(NamedTuple):
    kv: Ref  # [2, heads, pages * page_size, key lanes + value lanes]
    scales: Ref | None  # [2, heads, keys and values, pages * page_size], for int8
    arrived: Ref  # [2] DMA semaphores
    top: Ref  # [heads, rows, 1]: each row's largest score so far
    total: Ref  # [heads, rows, 1]
    weighted: Ref  # [heads, rows, width]


class _Span(NamedTuple):
    """The part of one sequence that a block of tokens needs."""

    seq: jax.Array
    begin: jax.Array  # The first position that any of its rows sees.
    end: jax.Array
    positions: jax.Array  # [rows, 1]
    owns_row: jax.Array  # [rows, 1]


def kernel(
    scalars: Scalars,
    queries: Ref,  # [heads, rows, width]
    pool: tuple[Ref, ...],  # In HBM, as attention/store.py lays it out.
    out: Ref,  # [heads, rows, width]
    scratch: Scratch,
    *,
    blocks: BlockShape,
    scale: float,
    soft_cap: float | None,
    causal: bool,
) -> None:
    first_head, token_block = pl.program_id(0) * blocks.heads, pl.program_id(1)
    block_size = scratch.kv.shape[2]
    out[...] = jnp.zeros_like(out)

    @pl.loop(scalars.first_seqs[token_block], scalars.end_seqs[token_block])
    def each_sequence(seq: jax.Array) -> None:
        span = _find_span(scalars, seq, token_block * blocks.tokens, blocks)
        if not causal:
            end = scalars.kv_lens[seq]
            begin, last = (
                jnp.maximum(end - scalars.window[0], 0),
                jnp.full_like(span.positions, end - 1),
            )
            span = span._replace(begin=begin, end=end, positions=last)
        first_block, end_block = _div(span.begin, block_size), pl.cdiv(span.end, block_size)

        def fetch(kv_block: jax.Array, *, wait: bool) -> None:
            _fetch_pages(scalars, pool, scratch, span, first_head, kv_block, wait=wait)

        fetch(first_block, wait=False)
        scratch.top[...] = jnp.full_like(scratch.top, jnp.finfo(jnp.float32).min)
        scratch.total[...] = jnp.zeros_like(scratch.total)
        scratch.weighted[...] = jnp.zeros_like(scratch.weighted)

        @pl.loop(first_block, end_block)
        def each_block(kv_block: jax.Array) -> None:
            fetch(kv_block + 1, wait=False)
            fetch(kv_block, wait=True)
            _add_block(queries, scratch, span, kv_block, scalars.window[0], scale, soft_cap)

        # Rows of other sequences were computed too, and whatever they hold is dropped here.
        for head in range(blocks.heads):
            result = scratch.weighted[head] / scratch.total[head]
            earlier = out[head].astype(jnp.float32)
            out[head] = jnp.where(span.owns_row, result, earlier).astype(out.dtype)


def _div(value: jax.Array, divisor: int) -> jax.Array:
    """Division of a non-negative value, without the sign corrections of `//`."""
    return jax.lax.div(value, jnp.int32(divisor))


def _find_span(
    scalars: Scalars, seq: jax.Array, block_start: jax.Array, blocks: BlockShape
) -> _Span:
    seq_start, seq_end = scalars.query_starts[seq], scalars.query_starts[seq + 1]
    token_to_position = scalars.kv_lens[seq] - seq_end
    first_position = jnp.maximum(seq_start, block_start) + token_to_position
    rows = jax.lax.broadcasted_iota(jnp.int32, (blocks.rows, 1), 0)
    tokens = block_start + _div(rows, blocks.group)
    return _Span(
        seq=seq,
        begin=jnp.maximum(first_position + 1 - scalars.window[0], 0),
        end=jnp.minimum(seq_end, block_start + blocks.tokens) + token_to_position,
        positions=tokens + token_to_position,
        owns_row=(tokens >= seq_start) & (tokens < seq_end),
    )


def _fetch_pages(
    scalars: Scalars,
    pool: tuple[Ref, ...],
    scratch: Scratch,
    span: _Span,
    first_head: jax.Array,
    kv_block: jax.Array,
    *,
    wait: bool,
) -> None:
    """Starts, or waits for, the copies of those of a block's pages that the span touches."""
    _, heads, block_size, _ = scratch.kv.shape
    page_size = pool[0].shape[3]
    block_pages = block_size // page_size
    pages_per_seq = scalars.page_table.shape[0] // scalars.kv_lens.shape[0]
    buffer, block_start = kv_block & 1, kv_block * block_pages
    first = jnp.maximum(block_start, _div(span.begin, page_size))
    end = jnp.minimum(block_start + block_pages, pl.cdiv(span.end, page_size))

    @pl.loop(first, jnp.maximum(first, end))
    def each_page(index: jax.Array) -> None:
        page = scalars.page_table[span.seq * pages_per_seq + index]
        offset = pl.multiple_of((index - block_start) * page_size, page_size)
        targets = [scratch.kv.at[buffer, :, pl.ds(offset, page_size)]]
        if scratch.scales is not None:
            targets.append(scratch.scales.at[buffer, :, :, pl.ds(offset, page_size)])
        for array, target in zip(pool, targets, strict=True):
            source = array.at[scalars.layer[0], page, pl.ds(first_head, heads)]
            copy = pltpu.make_async_copy(source, target, scratch.arrived.at[buffer])
            if wait:
                copy.wait()
            else:
                copy.start()


def _add_block(
    queries: Ref,
    scratch: Scratch,
    span: _Span,
    kv_block: jax.Array,
    window: jax.Array,
    scale: float,
    soft_cap: float | None,
) -> None:
    """Folds one fetched block of keys and values into the running softmax."""
    heads, _, width = queries.shape
    buffer, block_size = kv_block & 1, scratch.kv.shape[2]
    start = kv_block * block_size
    distance = span.positions - start - jax.lax.broadcasted_iota(jnp.int32, (1, block_size), 1)
    is_visible = (distance >= 0) & (distance < window)
    positions = start + jax.lax.broadcasted_iota(jnp.int32, (block_size, width), 0)
    is_used = (positions >= span.begin) & (positions < span.end)

    def product(left: jax.Array, right: jax.Array, right_axis: int) -> jax.Array:
        axes = (((1,), (right_axis,)), ((), ()))
        return jax.lax.dot_general(left, right, axes, precision_for(left.dtype), jnp.float32)

    @pl.loop(0, heads)
    def each_head(head: jax.Array) -> None:
        # When a key and a value share a tile, both slices are that tile: the queries are zero in
        # the value's lanes, and the caller drops the key's lanes from the output.
        keys = scratch.kv[buffer, head, :, :width]
        if keys.dtype != queries.dtype:
            keys = keys.astype(jnp.float32).astype(queries.dtype)
        values = scratch.kv[buffer, head, :, scratch.kv.shape[3] - width :]
        # A weight of zero does not hide a NaN in a page's tail or in a buffer never filled.
        values = jnp.where(is_used, values.astype(jnp.float32), 0).astype(keys.dtype)

        scores = scale * product(queries[head], keys, 1)
        if scratch.scales is not None:
            scales = jax.lax.bitcast_convert_type(scratch.scales[buffer, head], jnp.float32)
            scores *= scales[:1]
        if soft_cap is not None:
            scores = soft_cap * jnp.tanh(scores / soft_cap)
        scores = jnp.where(is_visible, scores, -jnp.inf)
        old_top = scratch.top[head]
        top = jnp.maximum(old_top, scores.max(axis=1, keepdims=True))
        weights, shrink = jnp.exp(scores - top), jnp.exp(old_top - top)
        scratch.top[head] = top
        scratch.total[head] = shrink * scratch.total[head] + weights.sum(axis=1, keepdims=True)
        if scratch.scales is not None:
            weights = jnp.where(is_visible, weights * scales[1:], 0)
        added = product(weights.astype(values.dtype), values, 0)
        scratch.weighted[head] = shrink * scratch.weighted[head] + added
