"""Attention for TPU: lays the arrays out for the Pallas kernel, and calls it twice.

Sequences with one new token get a block shape of their own, because a block of prompt rows would
be almost all padding for them.
"""

import functools
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jax_engine.pallas_kernels.attention import tpu_kernel, tpu_store
from jax_engine.pallas_kernels.attention.interface import (
    NO_BIAS,
    AttentionMetadata,
    KVCache,
    NewTokens,
    ScoreBias,
)
from jax_engine.pallas_kernels.attention.tpu_blocks import (
    BlockChooser,
    BlockShape,
    Tuning,
    tuning_for,
)
from jax_engine.pallas_kernels.attention.xla import XlaAttention, store_scales
from jax_engine.pallas_kernels.numerics import pad_axis, round_up
from jax_engine.pallas_kernels.overlaps import find_overlaps
from jax_engine.pallas_kernels.tpu_generations import LANES, SMALLEST, TpuGeneration, interpreter

# A bfloat16 tile has 16 rows, and DMAs and blocks must cover whole tiles.
PAGE_MULTIPLE = 16
# An 8-bit tile has 32 rows. int8 scales lie along the lanes, and need whole tiles there.
CODED_PAGE_MULTIPLES = {"fp8": 32, "int8": LANES}
# The page table is prefetched into scalar memory, which is 1 MiB and also holds the lengths.
MAX_PAGE_TABLE_BYTES = 768 * 2**10


@dataclass(frozen=True, kw_only=True)
class TpuAttention(XlaAttention):
    """Paged attention as a Pallas TPU kernel."""

    generation: TpuGeneration = SMALLEST
    tuning: Tuning | None = None  # Overrides the generation's row of tpu_blocks.json.
    interpret: bool = False
    in_xla: bool = False

    def __post_init__(self) -> None:
        if self.page_size % PAGE_MULTIPLE:
            raise ValueError(f"page_size must be a multiple of {PAGE_MULTIPLE}")

    @property
    def name(self) -> str:
        return "tpu_interpret" if self.interpret else "tpu"

    @property
    def _half_width(self) -> int:
        """Lanes for a key or a value. A small head's key and value share one 128-lane tile."""
        return LANES // 2 if self._is_small else round_up(self.head_dim, LANES)

    @property
    def _is_small(self) -> bool:
        return self.head_dim <= LANES // 2 and self.latent_dim is None

    def _page_format(self) -> jax.ShapeDtypeStruct:
        # In columns of 128 lanes: the tiles of a wider array take two loads each.
        shape = self.num_stored * self._half_width // LANES, self.page_size, LANES
        return jax.ShapeDtypeStruct(shape, self.cache_dtype)

    def portable(self) -> XlaAttention:
        return replace(self, in_xla=True)

    def pairs_heads(self, kv_heads: int) -> bool:
        """Two small heads can pass for one of 128 lanes, which halves the matrix unit's loads."""
        return self._is_small and kv_heads % 2 == 0 and self.codes != "int8"

    @property
    def _for_pairs(self) -> "TpuAttention":
        tuning = self.tuning or tuning_for(self.generation, self.head_dim)
        return replace(self, head_dim=LANES, tuning=tuning)

    def blocks_for(self, kv_heads: int, group: int) -> BlockChooser:
        if self.pairs_heads(kv_heads):
            return self._for_pairs.blocks_for(kv_heads // 2, 2 * group)
        return BlockChooser(
            tuning=self.tuning or tuning_for(self.generation, self.head_dim),
            generation=self.generation,
            kv_heads=kv_heads,
            group=group,
            page_size=self.page_size,
            width=max(self._half_width, LANES),
            key_bytes=self.num_stored * self._half_width * self.cache_dtype.itemsize,
        )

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
        num_tokens, kv_heads, half = len(queries), kv_cache[0].shape[2], self._half_width
        if self.pairs_heads(kv_heads):
            return self._attend_in_pairs(queries, new, kv_cache, layer, metadata, window, bias)
        if self.in_xla or bias.by_distance is not None:
            return super().__call__(queries, new, kv_cache, layer, metadata, window, bias)
        chooser = self.blocks_for(kv_heads, queries.shape[1] // kv_heads)
        group, width = chooser.group, chooser.width
        seqs = jnp.arange(len(metadata.kv_lens), dtype=jnp.int32)
        starts, lengths = metadata.query_starts[:-1], metadata.query_lens
        prompt_lengths = jnp.where(lengths > 1, lengths, 0)
        rows = queries.astype(self.dtype).reshape(num_tokens, kv_heads, group, -1)
        rows = pad_axis(rows, 3, width)
        sinks = None if bias.sinks is None else bias.sinks.reshape(kv_heads, group)
        run = functools.partial(
            self._run, layer=layer, metadata=metadata, window=window, sinks=sinks
        )

        own_entries = None
        if new is not None:
            entries, scales = self._encode(new, self.num_stored * half)
            bits = tpu_store.as_bits(entries).reshape(num_tokens, kv_heads, -1, LANES)
            settings = layer, metadata, prompt_lengths, self.generation, self.interpret
            stored = tpu_store.store_prompts(jnp.moveaxis(bits, 0, 2), kv_cache[0], *settings)
            kv_cache = stored, *store_scales(scales, kv_cache[1:], layer, metadata)
            own_entries = bits[starts]

        blocks = chooser.for_decode()
        single = pad_axis(rows[starts], 2, blocks.rows)
        decoded, kv_cache = run(single, own_entries, kv_cache, blocks, seqs, seqs + (lengths == 1))

        blocks = chooser.for_prefill(num_tokens)
        rows = pad_axis(rows, 0, round_up(num_tokens, blocks.tokens))
        rows = rows.reshape(-1, blocks.tokens, kv_heads, group, width).swapaxes(1, 2)
        flat = rows.reshape(-1, kv_heads, blocks.rows, width)
        out, _ = run(flat, None, kv_cache, blocks, starts, starts + prompt_lengths)
        out = out.reshape(rows.shape).swapaxes(1, 2).reshape(-1, kv_heads, group, width)

        def for_tokens(condition: jax.Array) -> jax.Array:
            return condition[:, None, None, None]

        is_single = for_tokens(lengths[metadata.token_seqs] == 1)
        out = jnp.where(is_single, decoded[:, :, :group][metadata.token_seqs], out[:num_tokens])
        out = jnp.where(for_tokens(jnp.arange(num_tokens) < metadata.num_tokens), out, 0)
        out = out[..., width - half : width - half + self.value_dim]
        return out.reshape(num_tokens, -1, self.value_dim).astype(jnp.float32), kv_cache

    def _attend_in_pairs(
        self, queries: jax.Array, new: NewTokens | None, kv_cache: KVCache, *rest: Any
    ) -> tuple[jax.Array, KVCache]:
        """A pair's pages hold both keys, then both values. A query is zero in the other's lanes."""
        [entries], tokens, half = kv_cache, len(queries), LANES // 2
        layers, pages, kv_heads, _, *page = entries.shape
        is_own = (jnp.arange(2)[:, None] == jnp.arange(LANES)[None] // half)[None, None, :, None]
        rows = pad_axis(queries, 2, half).reshape(tokens, kv_heads // 2, 2, -1, half)
        rows = jnp.where(is_own, jnp.concatenate([rows, rows], axis=-1), 0)
        new = jax.tree.map(lambda each: pad_axis(each, 2, half).reshape(tokens, -1, LANES), new)
        pairs = entries.reshape(layers, pages, kv_heads // 2, 2, *page)
        out, (pairs,) = self._for_pairs(rows.reshape(tokens, -1, LANES), new, (pairs,), *rest)
        out = out.reshape(rows.shape)
        out = jnp.where(is_own[..., :1], out[..., :half], out[..., half:])[..., : self.head_dim]
        return out.reshape(queries.shape), (pairs.reshape(entries.shape),)

    def _run(
        self,
        rows: jax.Array,  # [blocks of rows, kv_heads, rows, width]
        new: jax.Array | None,  # [blocks of rows, kv_heads, columns, LANES]
        kv_cache: KVCache,
        blocks: BlockShape,
        token_starts: jax.Array,  # [seqs]
        token_ends: jax.Array,  # [seqs]
        *,
        layer: jax.Array,
        metadata: AttentionMetadata,
        window: jax.Array,
        sinks: jax.Array | None,  # [kv_heads, group]
    ) -> tuple[jax.Array, KVCache]:
        """The result is shaped like `rows`. Those that no sequence owns may hold anything."""
        most = len(rows) + len(token_starts) * (blocks.tokens > 1)
        visits = find_overlaps(token_starts, token_ends, blocks.tokens, most)
        scalars = tpu_kernel.Scalars(
            layer=layer.reshape(1),
            window=window.reshape(1),
            num_visits=visits.total.reshape(1),
            seqs=visits.ranges,
            blocks=visits.blocks,
            token_starts=token_starts,
            token_ends=token_ends,
            kv_lens=metadata.kv_lens,
            page_table=metadata.page_table.reshape(-1),
        )

        def block_of(array: jax.Array) -> pl.BlockSpec:
            return pl.BlockSpec(
                (None, blocks.heads, *array.shape[2:]),
                lambda heads, visit, scalars: (scalars.blocks[visit], heads, 0, 0),
            )

        sinks_block = None
        if sinks is not None:  # For each row of a block, in every lane.
            sinks = jnp.tile(pad_axis(sinks, 1, blocks.group), (1, blocks.tokens))
            sinks = jnp.broadcast_to(sinks[..., None], (*sinks.shape, LANES))
            sinks_block = pl.BlockSpec((blocks.heads, *sinks.shape[1:]), lambda i, *_: (i, 0, 0))
        in_hbm, written = pl.BlockSpec(memory_space=pl.ANY), None if new is None else kv_cache[0]
        outputs = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (rows, written))
        out, written = pl.pallas_call(
            functools.partial(tpu_kernel.kernel, blocks=blocks, settings=self),
            out_shape=outputs,
            grid_spec=pltpu.PrefetchScalarGridSpec(
                num_scalar_prefetch=1,
                grid=(rows.shape[1] // blocks.heads, jnp.maximum(visits.total, 1)),
                in_specs=[
                    *jax.tree.map(block_of, (rows, new)),
                    (in_hbm,) * len(kv_cache),
                    sinks_block,
                ],
                out_specs=(block_of(rows), None if new is None else in_hbm),
                scratch_shapes=self._scratch(blocks, rows.shape[-1], kv_cache),
            ),
            input_output_aliases={} if new is None else {len(scalars) + 2: 1},
            compiler_params=self.generation.compiler_params("parallel", "arbitrary"),
            interpret=interpreter(self.interpret),
            name=f"ragged_paged_attention_{'decode' if blocks.tokens == 1 else 'prefill'}",
        )(scalars, rows, new, kv_cache, sinks)
        return out, kv_cache if new is None else (written, *kv_cache[1:])

    def _scratch(self, blocks: BlockShape, width: int, kv_cache: KVCache) -> list[Any]:
        size = blocks.pages * self.page_size
        scales = pltpu.VMEM((2, blocks.heads, 2, size), jnp.uint32)
        stream = tpu_kernel.Stream(
            kv=pltpu.VMEM((2, blocks.heads, kv_cache[0].shape[3], size, LANES), kv_cache[0].dtype),
            scales=scales if len(kv_cache) > 1 else None,
            done=pltpu.SemaphoreType.DMA((3,)),
            next_buffer=pltpu.SMEM((1,), jnp.int32),
        )
        sums = (
            pltpu.VMEM((blocks.heads, blocks.rows, n), jnp.float32) for n in (LANES, LANES, width)
        )
        return [stream, tpu_kernel.Softmax(*sums)]
