"""The Mosaic GPU kernel of ragged paged attention.

A thread block takes one tile of query rows, for one KV head. It copies the sequence's pages into
shared memory ahead of their use, multiplies on the tensor cores, and keeps a running softmax in
registers.
"""

import functools
import math
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_engine.pallas_kernels.attention.gpu import ROWS, GpuAttention, GpuBlocks
from jax_engine.pallas_kernels.attention.interface import Pool

Ref: TypeAlias = Any
_Softmax = tuple[jax.Array, jax.Array, jax.Array]  # Running maximum, total weight, weighted sum.
_LAYOUT: Any = plgpu.Layout.WGMMA


class Tiles(NamedTuple):
    """Each is [tiles]."""

    seqs: Ref
    first_rows: Ref  # Multiples of 8: a copy divides them by the height of a swizzled tile.
    shifts: Ref  # Row `r` is at position `(r + shift) // group`.
    begins: Ref  # The first position that any of its rows sees.
    ends: Ref  # 0 for a tile that is padding.


class _Shared(NamedTuple):
    queries: Ref  # [parts, rows, width]
    keys: Ref  # [stages, rows, width], as the pages hold them
    values: Ref  # [stages, rows, value_width]
    scales: Ref | None  # [stages, keys and values, rows]
    converted_keys: Ref | None  # [parts, rows, width]
    converted_values: Ref | None  # [parts, rows, value_width]
    queries_arrived: Ref
    block_arrived: Ref  # [stages]


def split(values: jax.Array, dtype: Any, parts: int) -> list[jax.Array]:
    """Narrow arrays that add up to `values`, the largest first."""
    pieces = []
    for _ in range(parts - 1):
        # Cut off by its bits, because XLA may drop a conversion that is converted back.
        bits = jax.lax.bitcast_convert_type(values, jnp.int32) & -(2**16)
        top = jax.lax.bitcast_convert_type(bits, jnp.float32)
        pieces.append(top.astype(dtype))
        values = values - top
    return [*pieces, values.astype(dtype)]


def attend(
    settings: GpuAttention,
    blocks: GpuBlocks,
    group: int,
    rows: jax.Array,  # [parts, kv_heads, rows, width]
    pool: Pool,
    tiles: Tiles,
    page_table: jax.Array,
    layer_and_window: jax.Array,  # [2]
) -> jax.Array:  # [kv_heads, tiles * 64, width] float32
    def buffer(count: int, width: int, dtype: Any) -> Any:
        swizzle = min(128, 64 * jnp.dtype(dtype).itemsize)
        tiling = plgpu.TilingTransform((8, swizzle // jnp.dtype(dtype).itemsize))
        transforms = tiling, plgpu.SwizzleTransform(swizzle)
        return plgpu.SMEM((count, ROWS, width), dtype, transforms=transforms)

    def converted(width: int) -> Any:
        return buffer(blocks.parts, width, rows.dtype) if blocks.converts else None

    copies = ROWS // blocks.rows_in_copy * 2 * len(pool)
    shared = _Shared(
        queries=buffer(blocks.parts, blocks.width, rows.dtype),
        keys=buffer(blocks.stages, blocks.width, pool[0].dtype),
        values=buffer(blocks.stages, blocks.value_width, pool[0].dtype),
        scales=plgpu.SMEM((blocks.stages, 2, ROWS), jnp.uint32) if len(pool) > 1 else None,
        converted_keys=converted(blocks.width),
        converted_values=converted(blocks.value_width),
        queries_arrived=plgpu.Barrier(num_arrivals=blocks.parts),
        block_arrived=plgpu.Barrier(num_arrivals=copies, num_barriers=blocks.stages),
    )
    inputs, structure = jax.tree.flatten((rows, pool, tiles, page_table, layer_and_window))
    scratch = {name: each for name, each in shared._asdict().items() if each is not None}

    def kernel(*refs: Ref, **given: Ref) -> None:
        own = _Shared(*map(given.get, _Shared._fields))
        arguments = jax.tree.unflatten(structure, refs[:-1])
        _Tile(settings, blocks, group, own, *arguments).run(refs[-1])

    kv_heads, count = rows.shape[1], len(tiles.seqs)
    return plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((kv_heads, count * ROWS, blocks.width), jnp.float32),
        scratch_types=scratch,
        grid=(count, kv_heads, blocks.width // blocks.value_width),
        grid_names=("tile", "head", "slice"),
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
        interpret=settings.interpret,
        kernel_name="ragged_paged_attention",
    )(*inputs)


class _Tile:
    """One thread block's work."""

    def __init__(
        self,
        settings: GpuAttention,
        blocks: GpuBlocks,
        group: int,
        shared: _Shared,
        rows: Ref,
        pool: tuple[Ref, ...],
        tiles: Tiles,
        page_table: Ref,
        layer_and_window: Ref,
    ) -> None:
        self.settings, self.blocks, self.group, self.shared = settings, blocks, group, shared
        self.rows, self.pool, self.page_table = rows, pool, page_table
        self.number, self.head = jax.lax.axis_index("tile"), jax.lax.axis_index("head")
        self.first_lane = jax.lax.axis_index("slice") * blocks.value_width
        self.seq, self.first_row, self.shift, self.begin, self.end = (
            each[self.number] for each in tiles
        )
        self.layer, self.window = layer_and_window[0], layer_and_window[1]
        self.first = _div(self.begin, blocks.rows_in_copy) * blocks.rows_in_copy
        self.num_blocks = _div(self.end - self.first + ROWS - 1, ROWS)

    def run(self, out: Ref) -> None:
        @pl.when(self.end > 0)
        def attend() -> None:
            shared, blocks = self.shared, self.blocks
            for part in range(blocks.parts):
                source = self.rows.at[part, self.head, pl.ds(self.first_row, ROWS)]
                plgpu.copy_gmem_to_smem(source, shared.queries.at[part], shared.queries_arrived)
            for index in range(blocks.stages):
                self._fetch(jnp.int32(index))
            plgpu.barrier_wait(shared.queries_arrived)
            empty = (
                plgpu.layout_cast(jnp.full(ROWS, -1e30, jnp.float32), _LAYOUT.reduce(1)),
                plgpu.layout_cast(jnp.zeros(ROWS, jnp.float32), _LAYOUT.reduce(1)),
                plgpu.layout_cast(jnp.zeros((ROWS, blocks.value_width), jnp.float32), _LAYOUT),
            )
            _, total, weighted = jax.lax.fori_loop(0, self.num_blocks, self._add_block, empty)
            place = pl.ds(self.number * ROWS, ROWS), pl.ds(self.first_lane, blocks.value_width)
            out[self.head, *place] = weighted / _by_row(total, weighted)

    def _fetch(self, index: jax.Array) -> None:
        shared, blocks, page_size = self.shared, self.blocks, self.settings.page_size
        size, stage = blocks.rows_in_copy, jax.lax.rem(index, jnp.int32(blocks.stages))

        @pl.when(index < self.num_blocks)
        def start_copies() -> None:
            copy = functools.partial(
                plgpu.copy_gmem_to_smem, barrier=shared.block_arrived.at[stage]
            )
            for row in range(0, ROWS, size):
                # The barrier counts copies, so past the end the last rows are copied again.
                position = jnp.minimum(self.first + index * ROWS + row, self.end - 1)
                page = self.layer, self.page_table[self.seq, _div(position, page_size)], self.head
                slots = pl.ds(_div(jax.lax.rem(position, jnp.int32(page_size)), size) * size, size)
                entries, own = self.pool[0].at[*page, slots], pl.ds(row, size)
                value_lanes = pl.ds(blocks.width + self.first_lane, blocks.value_width)
                copy(entries.at[:, pl.ds(0, blocks.width)], shared.keys.at[stage, own])
                copy(entries.at[:, value_lanes], shared.values.at[stage, own])
                for half in range(2 if shared.scales is not None else 0):
                    copy(self.pool[1].at[*page, half, slots], shared.scales.at[stage, half, own])  # type: ignore[union-attr]

    def _add_block(self, index: jax.Array, softmax: _Softmax) -> _Softmax:
        shared, settings, parts = self.shared, self.settings, self.blocks.parts
        stage, start = jax.lax.rem(index, jnp.int32(self.blocks.stages)), self.first + index * ROWS
        plgpu.barrier_wait(shared.block_arrived.at[stage])
        keys, values = self._operands(stage, start)
        top, total, weighted = softmax

        queries = [shared.queries.at[part] for part in range(parts)]
        zeros = plgpu.layout_cast(jnp.zeros((ROWS, ROWS), jnp.float32), _LAYOUT)
        scores = _multiply(zeros, queries, list(map(_transposed, keys)))
        if shared.scales is not None:
            scores *= self._scales(stage, 0, scores)
        scores *= settings.scale
        if settings.soft_cap is not None:
            scores = settings.soft_cap * jnp.tanh(scores / settings.soft_cap)
        positions = start + _iota(scores.shape, 1)
        is_used = is_visible = (positions >= self.begin) & (positions < self.end)
        if settings.causal:
            distance = _div(self.shift + _iota(scores.shape, 0), self.group) - positions
            is_visible &= (distance >= 0) & (distance < self.window)
        scores = jnp.where(is_visible, scores, -jnp.inf)

        new_top = jnp.maximum(top, scores.max(axis=1))
        weights = jnp.exp2((scores - _by_row(new_top, scores)) * math.log2(math.e))
        shrink = jnp.exp2((top - new_top) * math.log2(math.e))
        total = shrink * total + weights.sum(axis=1)
        if shared.scales is not None:
            weights = jnp.where(is_used, weights * self._scales(stage, 1, weights), 0)
        weighted *= _by_row(shrink, weighted)
        weighted = _multiply(weighted, split(weights, values[0].dtype, parts), values)
        plgpu.commit_smem()  # Every thread has done with the stage before it is filled again.
        self._fetch(index + self.blocks.stages)
        return new_top, total, weighted

    def _operands(self, stage: jax.Array, start: jax.Array) -> tuple[list[Ref], list[Ref]]:
        """A weight of zero does not hide a NaN in a page's tail, so unused values are cleared."""
        shared = self.shared
        keys, values = shared.keys.at[stage], shared.values.at[stage]

        def used_part(source: Ref, lanes: Any) -> jax.Array:
            entries = plgpu.layout_cast(source[:, lanes], _LAYOUT)
            if entries.dtype == jnp.int8:  # It has no conversion straight to float32.
                entries = entries.astype(jnp.bfloat16)
            positions = start + _iota(entries.shape, 0)
            is_used = (positions >= self.begin) & (positions < self.end)
            return jnp.where(is_used, entries.astype(jnp.float32), 0)

        def convert(source: Ref, targets: list[Ref]) -> list[Ref]:
            for lane in range(0, source.shape[1], 64):  # A little at a time, to spare registers.
                entries = used_part(source, pl.ds(lane, 64))
                pieces = split(entries, targets[0].dtype, len(targets))
                for target, piece in zip(targets, pieces, strict=True):
                    target[:, pl.ds(lane, 64)] = piece
            plgpu.commit_smem()
            return targets

        if shared.converted_keys is not None and shared.converted_values is not None:
            parts = range(self.blocks.parts)
            return (
                convert(keys, [shared.converted_keys.at[part] for part in parts]),
                convert(values, [shared.converted_values.at[part] for part in parts]),
            )

        @pl.when((start < self.begin) | (start + ROWS > self.end))
        def clear_in_place() -> None:
            convert(values, [values])

        return [keys], [values]

    def _scales(self, stage: jax.Array, half: int, like: jax.Array) -> jax.Array:
        assert self.shared.scales is not None
        bits = plgpu.layout_cast(self.shared.scales[stage, half], _LAYOUT.reduce(0))
        scales = jax.lax.bitcast_convert_type(bits, jnp.float32)
        return jax.lax.broadcast_in_dim(scales, like.shape, [1])


def _multiply(start: jax.Array, lefts: list[Any], rights: list[Ref]) -> jax.Array:
    """`start + sum(lefts) @ sum(rights)`, without the terms that float32 could not hold."""
    pairs = [(i, j) for i in range(len(lefts)) for j in range(len(rights) - i)]

    def add_products(sums: Ref) -> None:
        for i, j in sorted(pairs, key=sum, reverse=True):
            plgpu.wgmma(sums, lefts[i], rights[j])

    return pl.run_state(add_products)(plgpu.WGMMAAccumulatorRef.init(start))


def _transposed(ref: Ref) -> Ref:
    if hasattr(plgpu, "transpose_ref"):  # Until JAX 0.12.
        return plgpu.transpose_ref(ref, (1, 0))
    return ref.transpose((1, 0))


def _div(value: jax.Array, divisor: int) -> jax.Array:
    return jax.lax.div(value, jnp.int32(divisor))


def _iota(shape: tuple[int, ...], axis: int) -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=_LAYOUT)


def _by_row(column: jax.Array, like: jax.Array) -> jax.Array:
    return jax.lax.broadcast_in_dim(column, like.shape, [0])
