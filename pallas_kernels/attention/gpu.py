"""Attention for NVIDIA's Hopper GPUs: cuts the step into tiles for the Mosaic GPU kernel."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jax_engine.pallas_kernels.attention import store
from jax_engine.pallas_kernels.attention.interface import (
    AttentionKernel,
    NewTokens,
    Pool,
    RaggedLayout,
)
from jax_engine.pallas_kernels.numerics import pad_axis, round_up
from jax_engine.pallas_kernels.overlaps import find_overlaps

PAGE_MULTIPLE = 16
ROWS = 64  # Of queries in a tile, and of keys in a block: what one tensor core instruction takes.
_ROW_MULTIPLE = 8
_LANE_MULTIPLE = 64  # 128 bytes of a 16-bit type, the width of a swizzled tile.
_MOST_VALUE_LANES = 256  # More sums would not fit in the registers.
SHARED_BYTES = 226 * 2**10


@dataclass(frozen=True)
class GpuBlocks:
    width: int  # Of a query or key.
    value_width: int  # What one thread block sums of a value.
    rows_in_copy: int
    stages: int  # Blocks in flight.
    parts: int  # Tensor cores take 16 bits, so a float32 is a sum of three.
    converts: bool  # Whether entries need work before the tensor cores can read them.
    shared_bytes: int


@dataclass(frozen=True, kw_only=True)
class GpuAttention(AttentionKernel):
    interpret: Any = None  # The GPU interpreter's parameters.

    @property
    def name(self) -> str:
        return "cuda"

    @property
    def blocks(self) -> GpuBlocks:
        width, itemsize = round_up(self.head_dim, _LANE_MULTIPLE), store.entry_dtype(self).itemsize
        value_width = width if width <= _MOST_VALUE_LANES else math.gcd(width, _MOST_VALUE_LANES)
        parts, converts = 3 if self.dtype.itemsize == 4 else 1, itemsize != 2
        fixed = 2 * ROWS * parts * (width + converts * (width + value_width))
        stage = ROWS * ((width + value_width) * itemsize + 8)
        stages = 2 if fixed + 2 * stage <= SHARED_BYTES else 1
        rows_in_copy = math.gcd(self.page_size, ROWS)
        total = fixed + stages * stage
        return GpuBlocks(width, value_width, rows_in_copy, stages, parts, converts, total)

    def page_formats(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        shape = self.page_size, 2 * self.blocks.width
        return jax.ShapeDtypeStruct(shape, store.entry_dtype(self)), *store.scale_formats(self)

    def __call__(
        self,
        queries: jax.Array,
        new: NewTokens | None,
        pool: Pool,
        layer: jax.Array,
        layout: RaggedLayout,
        window: jax.Array,
    ) -> tuple[jax.Array, Pool]:
        # Mosaic GPU takes a while to import, and only this back end needs it.
        from jax_engine.pallas_kernels.attention import gpu_kernel

        if new is not None:
            pool = store.store_tokens(self, new, pool, layer, layout)
        num_tokens, kv_heads, blocks = len(queries), pool[0].shape[2], self.blocks
        group = queries.shape[1] // kv_heads

        # A row is one query head of one token, and a tile is 64 rows of one sequence.
        lengths = layout.query_lens
        # A copy starts at a multiple of 8 rows, so a first tile may begin with another's rows.
        starts = layout.query_starts[:-1] * group
        leads = starts % _ROW_MULTIPLE
        spans = jnp.where(lengths > 0, leads + lengths * group, 0)
        spare = min(len(lengths), num_tokens) * (ROWS + _ROW_MULTIPLE - 2)
        most = (num_tokens * group + spare) // ROWS
        count, seqs, places = find_overlaps(jnp.zeros_like(spans), spans, ROWS, most)
        kv_lens, offsets = layout.kv_lens[seqs], places * ROWS - leads[seqs]
        first_positions = kv_lens - lengths[seqs]
        ends = jnp.minimum(first_positions + (offsets + ROWS - 1) // group + 1, kv_lens)
        newest = first_positions + jnp.maximum(offsets, 0) // group
        if not self.causal:
            newest, ends = kv_lens - 1, kv_lens
        tiles = gpu_kernel.Tiles(
            seqs=seqs,
            first_rows=starts[seqs] + offsets,
            shifts=first_positions * group + offsets,
            begins=jnp.maximum(newest + 1 - window, 0),
            ends=jnp.where(jnp.arange(most) < count, ends, 0),
        )

        rows = queries.reshape(num_tokens, kv_heads, group, -1).swapaxes(0, 1)
        rows = rows.reshape(kv_heads, num_tokens * group, -1)
        rows = pad_axis(rows, 1, round_up(num_tokens * group, _ROW_MULTIPLE) + ROWS)
        rows = pad_axis(rows, 2, blocks.width)
        operand = jnp.dtype("bfloat16") if blocks.parts > 1 else self.dtype
        attend = functools.partial(gpu_kernel.attend, self, blocks, group)
        rows = jnp.stack(gpu_kernel.split(rows, operand, blocks.parts))
        out = attend(rows, pool, tiles, layout.page_table, jnp.stack([layer, window]))

        counts = -(-spans // ROWS)
        first_rows = (jnp.cumsum(counts) - counts) * ROWS + leads - starts
        tokens = jnp.arange(num_tokens)
        own = (first_rows[layout.token_seqs] + tokens * group)[:, None] + jnp.arange(group)[None]
        out = out[:, own, : self.head_dim].swapaxes(0, 1).reshape(queries.shape)
        is_real = (tokens < layout.num_tokens)[:, None, None]
        return jnp.where(is_real, out, 0), pool
