"""The Mosaic GPU kernel of ragged paged attention.

A thread block takes one work item, for one KV head. It copies the sequence's pages into shared
memory ahead of their use, multiplies on the tensor cores, and keeps a running softmax in registers.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_engine.pallas_kernels import mosaic_gpu
from jax_engine.pallas_kernels.attention.gpu_tiles import ROWS, GpuBlocks, WorkItems
from jax_engine.pallas_kernels.attention.interface import AttentionKernel
from jax_engine.pallas_kernels.mosaic_gpu import SUMS, Copy, Ref, by_row, div, filled
from jax_engine.pallas_kernels.numerics import split

_Softmax = tuple[jax.Array, jax.Array, jax.Array]  # Running maximum, total weight, weighted sum.
_LANES = 64  # Taken at a time, to spare registers.


class AttentionRefs(NamedTuple):
    """The kernel's inputs, in global memory."""

    queries: Ref  # [parts, kv_heads, rows, width], with a tile of padding at the end
    kv_cache: tuple[Ref, ...]
    items: WorkItems
    page_table: Ref
    layer: Ref  # [1]
    window: Ref  # [1]


class _AttentionBuffers(NamedTuple):
    """A thread block's shared memory."""

    queries: Ref  # [parts, ROWS, width]
    keys: Ref  # [stages, ROWS, width], as the pages hold them
    values: Ref | None  # [stages, ROWS, value_width], unless they are a part of the keys
    converted_keys: Ref | None  # [parts, ROWS, width]
    converted_values: Ref | None  # [parts, ROWS, value_width]
    spare: Ref | None  # [parts, ROWS, ROWS]
    arrived: Ref | None  # [stages]


def attend(
    settings: AttentionKernel, blocks: GpuBlocks, group: int, inputs: AttentionRefs, interpret: Any
) -> tuple[jax.Array, jax.Array]:
    """Returns the first two arguments of `merge_splits`."""
    gpu, cache_dtype, operand = blocks.gpu, inputs.kv_cache[0].dtype, inputs.queries.dtype
    (parts, kv_heads, *_), count = inputs.queries.shape, len(inputs.items.seqs)

    def stages(width: int) -> Any:
        shape, swizzle = (blocks.stages, ROWS, width), min(128, _LANES * cache_dtype.itemsize)
        return mosaic_gpu.stage_buffer(gpu, shape, cache_dtype, swizzle, blocks.rows_in_copy)

    def operands(width: int) -> Any:
        return mosaic_gpu.swizzled((parts, ROWS, width), operand, 128)

    has_values = settings.latent_dim is None
    shared = _AttentionBuffers(
        queries=operands(blocks.width),
        keys=stages(blocks.width),
        values=stages(blocks.value_width) if has_values else None,
        converted_keys=operands(blocks.width) if blocks.converts else None,
        converted_values=operands(blocks.value_width) if blocks.converts and has_values else None,
        spare=operands(ROWS) if blocks.has_spare else None,
        arrived=mosaic_gpu.stage_barriers(gpu, blocks.stages, _num_copies(settings, blocks)),
    )
    outputs = (
        jax.ShapeDtypeStruct((kv_heads, count * ROWS, blocks.out_width), jnp.float32),
        jax.ShapeDtypeStruct((kv_heads, count * ROWS), jnp.float32),
    )

    def body(inputs: AttentionRefs, outputs: tuple[Ref, Ref], shared: _AttentionBuffers) -> None:
        is_live = inputs.items.ends[jax.lax.axis_index("item")] > 0
        pl.when(is_live)(
            lambda: _AttentionItem(settings, blocks, group, inputs, shared).run(*outputs)
        )

    # The last axis is launched fastest, so the items that are padding come last.
    grid = {"item": count, "slice": blocks.out_width // blocks.value_width, "head": kv_heads}
    name = "ragged_paged_attention"
    return mosaic_gpu.launch(
        body, inputs, outputs, shared, grid=grid, name=name, interpret=interpret
    )


@dataclass
class _AttentionItem:
    """One thread block's work."""

    settings: AttentionKernel
    blocks: GpuBlocks
    group: int
    inputs: AttentionRefs
    shared: _AttentionBuffers

    def __post_init__(self) -> None:
        self.gpu, inputs = self.blocks.gpu, self.inputs
        self.number, self.head, self.slice = map(jax.lax.axis_index, ("item", "head", "slice"))
        self.item = item = WorkItems(*(each[self.number] for each in inputs.items))
        self.layer, self.window, self.end = inputs.layer[0], inputs.window[0], item.ends

        # The position of the tile's first row, and the first that it sees.
        self.has_positions = self.settings.causal or self.settings.two_sided_window
        self.oldest = div(item.shifts, self.group) if self.has_positions else self.end - 1
        if self.settings.two_sided_window:
            self.end = jnp.minimum(self.end, div(item.shifts + ROWS - 1, self.group) + self.window)
        self.begin = jnp.maximum(self.oldest + 1 - self.window, 0)
        first = div(self.begin, self.blocks.rows_in_copy) * self.blocks.rows_in_copy
        tile_blocks = div(self.end - first + ROWS - 1, ROWS)
        before = div(tile_blocks * item.split, item.splits)
        self.first = first + before * ROWS
        self.num_blocks = div(tile_blocks * (item.split + 1), item.splits) - before

    def run(self, out: Ref, log_totals: Ref) -> None:
        shared, blocks, copies = self.shared, self.blocks, _num_copies(self.settings, self.blocks)
        pipeline = mosaic_gpu.Pipeline(
            self.gpu, shared.arrived, blocks.stages, self.num_blocks, self._copies, copies
        )
        pipeline.start()
        # Through registers, because a copy could not start at any row.
        rows = self.inputs.queries.at[:, self.head, pl.ds(self.item.first_rows, ROWS)]
        for part in range(shared.queries.shape[0]):
            shared.queries[part] = mosaic_gpu.load(rows.at[part], SUMS, is_global=True)
        mosaic_gpu.commit(self.gpu)

        column = SUMS.reduce(1)
        sums = filled((ROWS, blocks.value_width), 0)
        empty = filled((ROWS,), -1e30, column), filled((ROWS,), 0, column), sums
        top, total, weighted = pipeline.run(self._add_block, empty)
        own = pl.ds(self.number * ROWS, ROWS)
        lanes = pl.ds(self.slice * blocks.value_width, blocks.value_width)
        # The total is 1 or more, unless the row sees no key of this split.
        out[self.head, own, lanes] = weighted * by_row(1 / jnp.maximum(total, 1), weighted)

        @pl.when(self.slice == 0)
        def write_totals() -> None:
            log_totals[self.head, own] = top * math.log(2) + jnp.log(total)

    def _place(self, position: jax.Array) -> tuple[tuple[jax.Array, ...], Any]:
        """The page, and the slots in it, of the copy that holds `position`."""
        size, page_size = self.blocks.rows_in_copy, self.settings.page_size
        column = div(position, page_size)
        page = self.layer, self.inputs.page_table[self.item.seqs, column], self.head
        return page, pl.ds(div(position - column * page_size, size) * size, size)

    def _copies(self, block: jax.Array, stage: jax.Array) -> list[Copy]:
        blocks, copies = self.blocks, []
        value_lanes = pl.ds(blocks.width + self.slice * blocks.value_width, blocks.value_width)
        for row in range(0, ROWS, blocks.rows_in_copy):
            # Each block has as many copies, so past the end the last rows are copied again.
            page, slots = self._place(jnp.minimum(self.first + block * ROWS + row, self.end - 1))
            entries, own = self.inputs.kv_cache[0].at[*page, slots], pl.ds(row, blocks.rows_in_copy)
            copies.append((entries.at[:, pl.ds(0, blocks.width)], self.shared.keys.at[stage, own]))
            if self.shared.values is not None:
                copies.append((entries.at[:, value_lanes], self.shared.values.at[stage, own]))
        return copies

    def _add_block(self, block: jax.Array, stage: jax.Array, softmax: _Softmax) -> _Softmax:
        top, total, weighted = softmax
        start = self.first + block * ROWS
        scales = self._scales(start)
        keys, values = self._operands(stage, start)
        scores = self._scores(keys, scales[0] if scales else None)
        # Every row sees all of a block that is at neither edge of the tile's window.
        is_edge = (start < self.end - self.window) | (start + ROWS > self.oldest + 1)
        if self.settings.two_sided_window:
            is_edge = (self.end > self.window) | (start + ROWS > self.end)
        scores = jax.lax.cond(is_edge, lambda: self._masked(scores, start), lambda: scores)

        new_top = jnp.maximum(top, scores.max(axis=1))
        weights, shrink = jnp.exp2(scores - by_row(new_top, scores)), jnp.exp2(top - new_top)
        total = shrink * total + weights.sum(axis=1)
        if scales:  # An unused slot's may be NaN.
            weights = jnp.where(scores == -jnp.inf, 0, weights * scales[1])
        lefts: list[Any] = split(weights, self.settings.dtype)
        if not self.gpu.has_wgmma:
            # mma's sums and its left operand have different layouts. The keys' memory is free now,
            # unless it holds the values too.
            spare = [each.at[:, pl.ds(0, ROWS)] for each in keys]
            if self.shared.spare is not None:
                spare = [self.shared.spare.at[part] for part in range(len(keys))]
            for target, left in zip(spare, lefts, strict=True):
                target[...] = left
            lefts = spare
        weighted *= by_row(shrink, weighted)
        return new_top, total, mosaic_gpu.multiply(self.gpu, weighted, [(lefts, values)])

    def _scores(self, keys: list[Ref], scales: jax.Array | None) -> jax.Array:
        """In base 2."""
        queries = [self.shared.queries.at[part] for part in range(len(keys))]

        def operands_at(lane: int) -> tuple[list[Ref], list[Ref]]:
            lanes = pl.ds(lane, _LANES)
            lefts = [each.at[:, lanes] for each in queries]
            return lefts, [mosaic_gpu.transposed(each.at[:, lanes]) for each in keys]

        operands = map(operands_at, range(0, self.blocks.width, _LANES))
        scores = mosaic_gpu.multiply(self.gpu, filled((ROWS, ROWS), 0), operands)
        if scales is not None:
            scores *= scales
        scale, cap = self.settings.scale, self.settings.soft_cap
        if cap is None:
            return scores * (scale * math.log2(math.e))
        return jnp.tanh(scores * (scale / cap)) * (cap * math.log2(math.e))

    def _masked(self, scores: jax.Array, start: jax.Array) -> jax.Array:
        own = self.oldest
        if self.has_positions:
            own = div(self.item.shifts + _iota(scores.shape, 0), self.group)
        distance = own - start - _iota(scores.shape, 1)
        if self.settings.two_sided_window:
            is_reached = (distance > -self.window) & (distance > own - self.end)
        else:
            is_reached = distance >= 0
        return jnp.where(is_reached & (distance < self.window), scores, -jnp.inf)

    def _operands(self, stage: jax.Array, start: jax.Array) -> tuple[list[Ref], list[Ref]]:
        """A weight of zero does not hide a NaN in a page's tail, so unused values are cleared."""
        shared = self.shared
        keys = self._convert(shared.keys.at[stage], shared.converted_keys)
        if shared.values is None:
            width = self.blocks.value_width
            values = [each.at[:, pl.ds(self.slice * width, width)] for each in keys]
        else:
            values = self._convert(shared.values.at[stage], shared.converted_values)

        @pl.when((start < self.begin) | (start + ROWS > self.end))
        def clear_unused() -> None:
            positions = start + _iota((ROWS, _LANES), 0)
            is_used = (positions >= self.begin) & (positions < self.end)
            for part in values:
                for lane in range(0, part.shape[1], _LANES):
                    own = part.at[:, pl.ds(lane, _LANES)]
                    own[...] = jnp.where(is_used, mosaic_gpu.load(own, SUMS), 0)
            mosaic_gpu.commit(self.gpu)

        return keys, values

    def _convert(self, source: Ref, buffer: Ref | None) -> list[Ref]:
        """`source` as the parts that the tensor cores take. With no `buffer`, it already is."""
        if buffer is None:
            return [source]
        targets = [buffer.at[part] for part in range(buffer.shape[0])]
        for lane in range(0, source.shape[1], _LANES):
            entries = mosaic_gpu.load(source.at[:, pl.ds(lane, _LANES)], SUMS)
            if entries.dtype == jnp.int8:  # It has no conversion straight to float32.
                entries = entries.astype(jnp.int32)
            elif entries.dtype.itemsize == 1:
                codes = jax.lax.bitcast_convert_type(entries, jnp.int8)
                entries = mosaic_gpu.fp8_values(self.gpu, codes)
            pieces = split(entries.astype(jnp.float32), self.settings.dtype)
            for target, piece in zip(targets, pieces, strict=True):
                target[:, pl.ds(lane, _LANES)] = piece
        mosaic_gpu.commit(self.gpu)
        return targets

    def _scales(self, start: jax.Array) -> list[jax.Array]:
        """Of an int8 block's keys and values, each [ROWS, ROWS]."""
        if len(self.inputs.kv_cache) == 1:
            return []
        page, slots = self._place(start)
        rows = (self.inputs.kv_cache[1].at[*page, half, slots] for half in (0, 1))
        bits = (mosaic_gpu.load(row, SUMS.reduce(0), is_global=True) for row in rows)
        scales = (jax.lax.bitcast_convert_type(each, jnp.float32) for each in bits)
        return [jax.lax.broadcast_in_dim(each, (ROWS, ROWS), [1]) for each in scales]


def _num_copies(settings: AttentionKernel, blocks: GpuBlocks) -> int:
    return settings.num_stored * ROWS // blocks.rows_in_copy


def _iota(shape: tuple[int, ...], axis: int) -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=SUMS)
