"""Attention for NVIDIA's GPUs from Ampere on: lays the arrays out for the Mosaic GPU kernel."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jax_engine.pallas_kernels.attention import gpu_tiles
from jax_engine.pallas_kernels.attention.gpu_tiles import ROWS, GpuBlocks
from jax_engine.pallas_kernels.attention.interface import (
    NO_BIAS,
    AttentionMetadata,
    KVCache,
    NewTokens,
    ScoreBias,
)
from jax_engine.pallas_kernels.attention.xla import XlaAttention
from jax_engine.pallas_kernels.gpu_generations import H100, Gpu
from jax_engine.pallas_kernels.numerics import (
    ceil_div,
    pad_axis,
    round_up,
    split,
    tensor_core_operand,
)

_LANE_MULTIPLE = 64  # 128 bytes of a 16-bit type, the width of a swizzled tile.


@dataclass(frozen=True, kw_only=True)
class GpuAttention(XlaAttention):
    """Paged attention as a Mosaic GPU kernel, split over long contexts as in Flash-Decoding."""

    gpu: Gpu = H100
    interpret: Any = None  # The GPU interpreter's parameters.

    @property
    def name(self) -> str:
        return "cuda"

    @property
    def page_multiple(self) -> int:
        """A block's int8 scales are read from one page."""
        return ROWS if self.codes == "int8" else 16

    @property
    def blocks(self) -> GpuBlocks:
        width, itemsize = round_up(self.head_dim, _LANE_MULTIPLE), self.cache_dtype.itemsize
        (_, parts), converts = tensor_core_operand(self.dtype), itemsize != 2
        # More sums would not fit in the registers, where mma also holds its operands.
        most_lanes = 256 if self.gpu.has_wgmma and not converts else 128
        out_width = round_up(self.value_dim, _LANE_MULTIPLE)
        value_width = out_width if out_width <= most_lanes else math.gcd(out_width, most_lanes)
        copied = width if self.latent_dim else width + value_width
        has_spare = self.latent_dim is not None and not self.gpu.has_wgmma
        fixed = 2 * ROWS * parts * (width + converts * copied + has_spare * ROWS)
        stage = ROWS * copied * itemsize
        stages = 2 if fixed + 2 * stage <= self.gpu.buffer_bytes else 1
        return GpuBlocks(
            gpu=self.gpu,
            width=width,
            out_width=out_width,
            value_width=value_width,
            rows_in_copy=math.gcd(self.page_size, ROWS),
            stages=stages,
            converts=converts,
            has_spare=has_spare,
            shared_bytes=fixed + stages * stage,
        )

    def _page_format(self) -> jax.ShapeDtypeStruct:
        shape = self.page_size, self.num_stored * self.blocks.width
        return jax.ShapeDtypeStruct(shape, self.cache_dtype)

    def portable(self) -> XlaAttention:
        return XlaAttention(**self.settings)

    def scratch_rows(self, seqs: int, kv_heads: int) -> int:
        return (seqs * kv_heads + self.gpu.thread_blocks) * ROWS  # A tile for each work item.

    def prepare(self, metadata: AttentionMetadata, heads: int, kv_heads: int) -> AttentionMetadata:
        wanted = ceil_div(self.gpu.thread_blocks, kv_heads)
        schedule = gpu_tiles.make_schedule(metadata, heads // kv_heads, wanted, self.causal)
        # Or else XLA moves the cheap parts of it back into the loop over layers.
        return metadata._replace(schedule=jax.lax.optimization_barrier(schedule))

    def __call__(
        self,
        queries: jax.Array,
        new: NewTokens | None,
        kv_cache: KVCache,
        layer: jax.Array,
        metadata: AttentionMetadata,
        window: jax.Array,
        bias: ScoreBias = NO_BIAS,
    ) -> tuple[jax.Array, KVCache]:
        if bias.by_distance is not None:
            return self.portable()(queries, new, kv_cache, layer, metadata, window, bias)
        # Mosaic GPU takes a while to import, and only this back end needs it.
        from jax_engine.pallas_kernels.attention import gpu_kernel

        if new is not None:
            kv_cache = self._store(new, kv_cache, layer, metadata)
        (num_tokens, heads, _), kv_heads = queries.shape, kv_cache[0].shape[2]
        group = heads // kv_heads
        schedule = metadata.schedule or self.prepare(metadata, heads, kv_heads).schedule

        rows = queries.reshape(num_tokens, kv_heads, group, -1).swapaxes(0, 1)
        rows = rows.reshape(kv_heads, num_tokens * group, -1)
        rows = pad_axis(pad_axis(rows, 1, num_tokens * group + ROWS), 2, self.blocks.width)
        inputs = gpu_kernel.AttentionRefs(
            queries=jnp.stack(split(rows, self.dtype)),
            kv_cache=kv_cache,
            items=schedule.items,
            page_table=metadata.page_table,
            layer=layer.reshape(1),
            window=window.reshape(1),
        )
        results, log_totals = gpu_kernel.attend(self, self.blocks, group, inputs, self.interpret)
        out = gpu_tiles.merge_splits(results, log_totals, schedule, bias.sinks)
        is_live = jnp.arange(num_tokens)[:, None, None] < metadata.num_tokens
        out = out[..., : self.value_dim].reshape(num_tokens, heads, -1)
        return jnp.where(is_live, out, 0), kv_cache
