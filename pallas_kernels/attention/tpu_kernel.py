"""The Pallas TPU kernel of ragged paged attention.

A grid step is a visit: one block of query rows meets one sequence, for a block of KV heads. The
sequence's pages stream from HBM through two buffers, one filling while the other is used. The last
block of a visit is used while the first of the next visit arrives, so the stream never stops.
Large blocks cost the least for each key, but are computed whole, so small ones take what is left.
"""

import functools
import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jax_engine.pallas_kernels.attention.interface import AttentionKernel
from jax_engine.pallas_kernels.attention.tpu_blocks import BlockShape
from jax_engine.pallas_kernels.attention.tpu_store import merge_rows, tile_rows
from jax_engine.pallas_kernels.numerics import precision_for
from jax_engine.pallas_kernels.tpu_generations import LANES, Ref

_Place = tuple[jax.Array, jax.Array]  # A block's first position, and its buffer.


class Scalars(NamedTuple):
    """What is prefetched into scalar memory."""

    layer: Ref  # [1]
    window: Ref  # [1]
    num_visits: Ref  # [1]
    seqs: Ref  # [visits]
    blocks: Ref  # [visits]: of query rows
    token_starts: Ref  # [seqs]: counted as the blocks count them
    token_ends: Ref  # [seqs]
    kv_lens: Ref  # [seqs]
    page_table: Ref  # [seqs * pages_per_seq]


class Stream(NamedTuple):
    """The double buffer that pages stream through."""

    kv: Ref  # [2, heads, columns, pages * page_size, LANES]: the keys' columns, then the values'
    scales: Ref | None  # [2, heads, keys and values, pages * page_size], for int8
    done: Ref  # [3] DMA semaphores: one for each buffer, and one for a write
    next_buffer: Ref  # [1], in scalar memory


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

    def add_sinks(self, scores: jax.Array) -> None:  # [heads, rows, LANES]
        self.top[...] = scores
        self.total[...] = jnp.full_like(self.total, 1 / LANES)

    def result(self, head: int) -> jax.Array:  # [rows, width]
        return self.weighted[head] / self.total[head].sum(axis=1, keepdims=True)


def kernel(
    scalars: Scalars,
    queries: Ref,  # [heads, rows, width]
    new: Ref | None,  # [heads, columns, LANES]: the bits of a decode's key and value
    kv_cache: tuple[Ref, ...],  # In HBM.
    sinks: Ref | None,  # [heads, rows, LANES]
    out: Ref,  # Like `queries`.
    written: Ref | None,  # With `new`, an alias of `kv_cache[0]` to write to.
    stream: Stream,
    softmax: Softmax,
    *,
    blocks: BlockShape,
    settings: AttentionKernel,
) -> None:
    visit, num_visits = pl.program_id(1), scalars.num_visits[0]
    kv_cache = kv_cache if written is None else (written, *kv_cache[1:])
    pages = _Pages(scalars, kv_cache, stream, pl.program_id(0))
    large, small = blocks.pages * pages.size, blocks.tail_pages * pages.size
    find_span = functools.partial(_find_span, scalars, blocks, pages.size, settings)

    @pl.when(visit < num_visits)  # A grid has at least one step.
    def attend() -> None:
        span = find_span(visit)
        after = find_span(jnp.minimum(visit + 1, num_visits - 1))
        after = after._replace(end=jnp.where(visit + 1 < num_visits, after.end, 0))
        # Blocks start at the window's first page, so that none before it is fetched or computed.
        first, first_after = (_round_down(each.begin, pages.size) for each in (span, after))

        def length_at(span: Span, start: jax.Array) -> jax.Array:
            return jnp.minimum(span.end - start, jnp.where(start < span.tail, large, small))

        @pl.when(visit == 0)
        def prime() -> None:
            stream.next_buffer[0] = 0
            pages.fetch(span.seq, first, length_at(span, first), jnp.int32(0), large, wait=False)

        def visit_block(size: int, place: _Place) -> _Place:
            start, buffer = place
            is_last = start + size >= span.end
            seq, position, length = jax.tree.map(
                lambda theirs, own: jnp.where(is_last, theirs, own),
                (after.seq, first_after, length_at(after, first_after)),
                (span.seq, start + size, length_at(span, start + size)),
            )
            pages.fetch(seq, position, length, 1 - buffer, large, wait=False)
            pages.fetch(span.seq, start, span.end - start, buffer, size, wait=True)
            if new is not None:
                pl.when(is_last)(lambda: pages.write(new, span, start, buffer, wait=False))
            kv = stream.kv.at[buffer, :, :, :size]
            scales = None if stream.scales is None else stream.scales.at[buffer, :, :, :size]
            masks = size == small or blocks.tokens == 1
            _add_block(queries, kv, scales, softmax, span if masks else None, start, settings)
            if new is not None:
                pl.when(is_last)(lambda: pages.write(new, span, start, buffer, wait=True))
            return start + size, 1 - buffer

        softmax.clear()
        if sinks is not None:  # The running maximum is of scores that are not scaled yet.
            softmax.add_sinks(sinks[...] * (1 / (settings.soft_cap or settings.scale)))
        place = first, stream.next_buffer[0]
        for size, stop in [(large, span.tail)] * (large > small) + [(small, span.end)]:
            place = jax.lax.while_loop(
                lambda place, stop=stop: place[0] < stop,  # type: ignore[misc]
                functools.partial(visit_block, size),
                place,
            )
        stream.next_buffer[0] = place[1]
        # Rows of other sequences were computed too, and whatever they hold is dropped here.
        for head in range(blocks.heads):
            earlier = out[head].astype(jnp.float32)
            out[head] = jnp.where(span.owns_row, softmax.result(head), earlier).astype(out.dtype)


def _add_block(
    queries: Ref,  # [heads, rows, width]
    kv: Ref,  # [heads, columns, size, LANES]
    scales: Ref | None,  # [heads, keys and values, size]
    softmax: Softmax,
    span: Span | None,  # None if every row sees all of the block.
    start: jax.Array,  # The block's first position.
    settings: AttentionKernel,
) -> None:
    """Folds one block of keys and values into the online softmax."""
    (heads, _, width), size, dtype = queries.shape, kv.shape[2], queries.dtype
    own_columns = width // LANES  # Of a key, or of a value.
    if span:
        columns = jax.lax.broadcasted_iota(jnp.int32, (1, size), 1)
        is_used = is_visible = _is_within(start + columns, span.begin, span.end)  # By any row.
        if span.positions is not None:
            newest = span.positions - start
            if settings.causal:
                is_reached = columns <= newest
            else:
                is_reached = is_used & (columns < newest + span.window)
            is_visible = is_reached & (columns > newest - span.window)  # [rows, size]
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
        # When a key and a value share their tiles, both slices are those: the queries are zero in
        # lanes that only the value has, and the caller drops the others from the output.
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


def _div(value: jax.Array, divisor: int) -> jax.Array:
    """Division of a non-negative value, without the sign corrections of `//`."""
    if divisor & divisor - 1 == 0:
        return value >> divisor.bit_length() - 1
    return jax.lax.div(value, jnp.int32(divisor))


def _round_down(value: jax.Array, multiple: int) -> jax.Array:
    return _div(value, multiple) * multiple


def _find_span(
    scalars: Scalars,
    blocks: BlockShape,
    page_size: int,
    settings: AttentionKernel,
    visit: jax.Array,
) -> Span:
    seq, block_start = scalars.seqs[visit], scalars.blocks[visit] * blocks.tokens
    seq_start, seq_end = scalars.token_starts[seq], scalars.token_ends[seq]
    length, window = scalars.kv_lens[seq], scalars.window[0]
    rows = jax.lax.broadcasted_iota(jnp.int32, (blocks.rows, 1), 0)
    tokens = block_start + _div(rows, blocks.group)
    has_positions = settings.causal or settings.two_sided_window

    def position_of(token: jax.Array) -> jax.Array:
        return length - seq_end + token if has_positions else jnp.full_like(token, length - 1)

    first_end = position_of(jnp.maximum(seq_start, block_start)) + 1
    end = position_of(jnp.minimum(seq_end, block_start + blocks.tokens) - 1) + 1
    common_end = first_end  # Of what every row sees, if the window hides nothing.
    if settings.two_sided_window:
        end = common_end = jnp.minimum(end - 1 + window, length)
    tail = end - blocks.tail_limit(page_size)
    if blocks.tokens > 1:  # Large blocks of prompt rows have no masks, so every row must see all.
        tail = jnp.where(end <= window, common_end + 1 - blocks.pages * page_size, 0)
    return Span(
        seq=seq,
        begin=jnp.maximum(first_end - window, 0),
        tail=tail,
        end=end,
        window=window,
        positions=None if blocks.tokens == 1 or not has_positions else position_of(tokens),
        owns_row=(tokens >= seq_start) & (tokens < seq_end),
    )


class _Pages:
    """The DMAs between the KV cache and the buffers. Each method starts them, or waits for them."""

    def __init__(
        self, scalars: Scalars, kv_cache: tuple[Ref, ...], stream: Stream, head_block: jax.Array
    ) -> None:
        self.size = kv_cache[0].shape[4]
        self._scalars, self._cache, self._stream = scalars, kv_cache, stream
        self._heads = pl.ds(head_block * stream.kv.shape[1], stream.kv.shape[1])

    def fetch(
        self,
        seq: jax.Array,
        start: jax.Array,
        length: jax.Array,
        buffer: jax.Array,
        most: int,
        *,
        wait: bool,
    ) -> None:
        """The pages of `length` positions from `start`, or of `most` if that is fewer."""
        stream = self._stream

        def copy_page(index: jax.Array) -> None:
            slots = pl.ds(pl.multiple_of(index * self.size, self.size), self.size)
            targets = [stream.kv.at[buffer, :, :, slots]]
            if stream.scales is not None:
                targets.append(stream.scales.at[buffer, :, :, slots])
            page = None if wait else self._page(seq, _div(start, self.size) + index)
            for array, target in zip(self._cache, targets, strict=True):
                # A wait needs only the size.
                _copy(array.at[*page] if page else target, target, stream.done.at[buffer], wait)

        # Unrolled, the copies are predicated instructions among the others, and need no branch.
        @pl.loop(0, most // self.size, unroll=True)
        def each_page(index: jax.Array) -> None:
            pl.when(index * self.size < length)(lambda: copy_page(index))

    def write(
        self, new: Ref, span: Span, start: jax.Array, buffer: jax.Array, *, wait: bool
    ) -> None:
        """Puts the last key and value into the block, and sends that tile back to its page."""
        rows = tile_rows(self._cache[0])
        first = _round_down(span.end - 1, rows)
        tile = self._stream.kv.at[buffer, :, :, pl.ds(pl.multiple_of(first - start, rows), rows)]
        if not wait:
            row = span.end - 1 - first
            for head, column in itertools.product(*map(range, new.shape[:2])):
                own = new[head, column : column + 1]
                tile[head, column] = merge_rows(tile[head, column], own, row, row + 1)
        slots = pl.ds(pl.multiple_of(first - _round_down(first, self.size), rows), rows)
        target = self._cache[0].at[*self._page(span.seq, _div(first, self.size)), :, slots]
        _copy(tile, target, self._stream.done.at[2], wait)

    def _page(self, seq: jax.Array, index: jax.Array) -> tuple[Ref, ...]:
        scalars = self._scalars
        pages_per_seq = scalars.page_table.shape[0] // scalars.kv_lens.shape[0]
        return scalars.layer[0], scalars.page_table[seq * pages_per_seq + index], self._heads


def _copy(source: Ref, target: Ref, semaphore: Ref, wait: bool) -> None:
    copy = pltpu.make_async_copy(source, target, semaphore)
    if wait:
        copy.wait()
    else:
        copy.start()
