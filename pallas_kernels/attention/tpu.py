"""Attention for TPU: chooses block shapes and lays the arrays out for the Pallas kernel."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jax_engine.pallas_kernels.attention import tpu_kernel
from jax_engine.pallas_kernels.attention.interface import (
    AttentionKernel,
    NewTokens,
    Pool,
    RaggedLayout,
)
from jax_engine.pallas_kernels.attention.store import entry_dtype, scale_formats, store_tokens
from jax_engine.pallas_kernels.attention.tpu_kernel import LANES
from jax_engine.pallas_kernels.numerics import ceil_div, pad_axis, round_up

# A bfloat16 tile has 16 rows, and DMAs and blocks must cover whole tiles.
PAGE_MULTIPLE = 16
# An 8-bit tile has 32 rows. int8 scales lie along the lanes, and need whole tiles there.
CODED_PAGE_MULTIPLES = {"fp8": 32, "int8": LANES}
# The page table is prefetched into scalar memory, which is 1 MiB and also holds the lengths.
MAX_PAGE_TABLE_BYTES = 768 * 2**10
# What the blocks may take of the 16 MiB of vector memory that every generation gives a kernel.
_VMEM_BUDGET = 8 * 2**20


@dataclass(frozen=True, kw_only=True)
class TpuAttention(AttentionKernel):
    query_rows: int = 128  # Tokens times query heads of one KV head, in a block.
    kv_block: int = 512
    interpret: bool = False

    def __post_init__(self) -> None:
        if self.page_size % PAGE_MULTIPLE:
            raise ValueError(f"page_size must be a multiple of {PAGE_MULTIPLE}")

    @property
    def name(self) -> str:
        return "tpu_interpret" if self.interpret else "tpu"

    @property
    def _half_width(self) -> int:
        """Lanes for a key or a value. A small head's key and value share one 128-lane tile."""
        return LANES // 2 if self.head_dim <= LANES // 2 else round_up(self.head_dim, LANES)

    def page_formats(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        entries = jax.ShapeDtypeStruct((self.page_size, 2 * self._half_width), entry_dtype(self))
        return entries, *scale_formats(self)

    def __call__(
        self,
        queries: jax.Array,
        new: NewTokens | None,
        pool: Pool,
        layer: jax.Array,
        layout: RaggedLayout,
        window: jax.Array,
    ) -> tuple[jax.Array, Pool]:
        if new is not None:
            pool = store_tokens(self, new, pool, layer, layout)
        half, num_tokens, kv_heads = self._half_width, len(queries), pool[0].shape[2]
        group = queries.shape[1] // kv_heads
        blocks = self._block_shape(num_tokens, kv_heads, group)
        width = max(half, LANES)
        rows = queries.astype(self.dtype).reshape(num_tokens, kv_heads, group, -1).swapaxes(0, 1)
        rows = pad_axis(pad_axis(rows, 1, round_up(num_tokens, blocks.tokens)), 3, width)
        out = self._run(rows.reshape(kv_heads, -1, width), pool, layer, layout, window, blocks)
        first_lane = width - half
        out = out.reshape(rows.shape)[:, :num_tokens, :, first_lane : first_lane + self.head_dim]
        return out.swapaxes(0, 1).reshape(queries.shape).astype(jnp.float32), pool

    def _block_shape(self, num_tokens: int, kv_heads: int, group: int) -> tpu_kernel.BlockShape:
        tokens = round_up(min(num_tokens, ceil_div(self.query_rows, group)), PAGE_MULTIPLE)
        pages = max(1, self.kv_block // self.page_size)
        width, itemsize = max(self._half_width, LANES), self.dtype.itemsize
        # Two buffers each of pages, queries and outputs, and the float32 softmax state.
        head_bytes = 2 * pages * self.page_size * 2 * self._half_width * itemsize
        head_bytes += tokens * group * (4 * width * itemsize + 4 * (width + 2 * LANES))
        most = max(1, _VMEM_BUDGET // head_bytes)
        heads = max(n for n in range(1, most + 1) if kv_heads % n == 0)
        return tpu_kernel.BlockShape(heads=heads, tokens=tokens, group=group, pages=pages)

    def _run(
        self,
        rows: jax.Array,  # [kv_heads, tokens * group, width]
        pool: Pool,
        layer: jax.Array,
        layout: RaggedLayout,
        window: jax.Array,
        blocks: tpu_kernel.BlockShape,
    ) -> jax.Array:  # [kv_heads, tokens * group, width]
        kv_heads, num_rows, width = rows.shape
        num_blocks = num_rows // blocks.rows
        # Each block of tokens visits the sequences that overlap it: [first_seqs, end_seqs).
        block_starts = jnp.arange(num_blocks)[:, None] * blocks.tokens
        is_live = jnp.arange(layout.kv_lens.shape[0]) < layout.num_seqs
        first_seqs = is_live & (layout.query_starts[1:] <= block_starts)
        end_seqs = is_live & (layout.query_starts[:-1] < block_starts + blocks.tokens)
        scalars = tpu_kernel.Scalars(
            layer=layer.reshape(1),
            window=window.reshape(1),
            first_seqs=first_seqs.sum(axis=1, dtype=jnp.int32),
            end_seqs=end_seqs.sum(axis=1, dtype=jnp.int32),
            query_starts=layout.query_starts,
            kv_lens=layout.kv_lens,
            page_table=layout.page_table.reshape(-1),
        )
        row_block = pl.BlockSpec(
            (blocks.heads, blocks.rows, width), lambda heads, block, _: (heads, block, 0)
        )
        block_size = blocks.pages * self.page_size
        scales = pltpu.VMEM((2, blocks.heads, 2, block_size), jnp.uint32)
        scratch = tpu_kernel.Scratch(
            kv=pltpu.VMEM((2, blocks.heads, block_size, pool[0].shape[-1]), pool[0].dtype),
            scales=scales if len(pool) > 1 else None,
            arrived=pltpu.SemaphoreType.DMA((2,)),
            top=pltpu.VMEM((blocks.heads, blocks.rows, 1), jnp.float32),
            total=pltpu.VMEM((blocks.heads, blocks.rows, 1), jnp.float32),
            weighted=pltpu.VMEM((blocks.heads, blocks.rows, width), jnp.float32),
        )
        checks = pltpu.InterpretParams(uninitialized_memory="nan", detect_races=True)
        return pl.pallas_call(
            functools.partial(
                tpu_kernel.kernel,
                blocks=blocks,
                scale=self.scale,
                soft_cap=self.soft_cap,
                causal=self.causal,
            ),
            out_shape=jax.ShapeDtypeStruct(rows.shape, rows.dtype),
            grid_spec=pltpu.PrefetchScalarGridSpec(
                num_scalar_prefetch=1,
                grid=(kv_heads // blocks.heads, num_blocks),
                in_specs=[row_block, (pl.BlockSpec(memory_space=pl.ANY),) * len(pool)],
                out_specs=row_block,
                scratch_shapes=[scratch],
            ),
            compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel")),
            interpret=checks if self.interpret else False,
            name="ragged_paged_attention",
        )(scalars, rows, pool)
