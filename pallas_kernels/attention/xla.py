"""Portable attention in plain XLA operations.

Queries are cut into tiles, and loops with data-dependent bounds visit only the tiles and pages
that exist. So the cost follows the true lengths, and not the size of the page table.
It also takes the pages of the TPU and CUDA kernels, whose rows are padded or cut into columns.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_engine.pallas_kernels.attention.interface import (
    AttentionKernel,
    AttentionMetadata,
    KVCache,
    NewTokens,
)
from jax_engine.pallas_kernels.attention.store import entry_dtype, scale_formats, store_tokens
from jax_engine.pallas_kernels.numerics import einsum

_Softmax = tuple[jax.Array, jax.Array, jax.Array]  # Running maximum, total weight, weighted sum.


class _Tiles(NamedTuple):
    """Runs of consecutive tokens, each within one sequence."""

    seqs: jax.Array  # [tiles]
    tokens: jax.Array  # [tiles, tile_size]
    positions: jax.Array  # [tiles, tile_size]
    is_live: jax.Array  # [tiles, tile_size]


@dataclass(frozen=True, kw_only=True)
class XlaAttention(AttentionKernel):
    query_block: int = 64  # Tokens in a tile of a sequence that has several.
    decode_block: int = 8  # Sequences with one token that are taken together.
    kv_block: int = 128

    @property
    def name(self) -> str:
        return "xla"

    def page_formats(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        # On CPU a scatter widens a narrow float array, and so copies it. Integers are left alone.
        bits = jnp.dtype(f"uint{8 * entry_dtype(self).itemsize}")
        return jax.ShapeDtypeStruct((self.page_size, 2 * self.head_dim), bits), *scale_formats(self)

    def __call__(
        self,
        queries: jax.Array,
        new: NewTokens | None,
        kv_cache: KVCache,
        layer: jax.Array,
        metadata: AttentionMetadata,
        window: jax.Array,
    ) -> tuple[jax.Array, KVCache]:
        if new is not None:
            kv_cache = store_tokens(self, new, kv_cache, layer, metadata)
        num_tokens, kv_heads = len(queries), kv_cache[0].shape[2]
        grouped = queries.reshape(num_tokens, kv_heads, -1, self.head_dim)
        max_seqs, lengths = len(metadata.kv_lens), metadata.query_lens

        def attend(out: jax.Array, chosen: jax.Array, tile_size: int, together: int) -> jax.Array:
            counts = jnp.where(chosen, -(-lengths // tile_size), 0)

            def visit(index: jax.Array, out: jax.Array) -> jax.Array:
                numbers = index * together + jnp.arange(together)
                tiles = _find_tiles(metadata, counts, numbers, tile_size)
                if not self.causal:
                    last = metadata.kv_lens[tiles.seqs][:, None] - 1
                    tiles = tiles._replace(positions=jnp.broadcast_to(last, tiles.tokens.shape))
                result = self._attend_tiles(grouped, tiles, kv_cache, layer, metadata, window)
                targets = jnp.where(tiles.is_live, tiles.tokens, num_tokens)
                return out.at[targets].set(result, mode="drop")

            return jax.lax.fori_loop(0, -(-counts.sum() // together), visit, out)

        out = attend(jnp.zeros_like(grouped), lengths == 1, 1, min(self.decode_block, max_seqs))
        if num_tokens > 1:
            out = attend(out, lengths > 1, min(self.query_block, num_tokens), 1)
        return out.reshape(queries.shape), kv_cache

    def _attend_tiles(
        self,
        grouped: jax.Array,  # [tokens, kv_heads, group, head_dim]
        tiles: _Tiles,
        kv_cache: KVCache,
        layer: jax.Array,
        metadata: AttentionMetadata,
        window: jax.Array,
    ) -> jax.Array:  # [tiles, tile_size, kv_heads, group, head_dim]
        queries = grouped[tiles.tokens].astype(self.dtype)
        block_pages = max(1, self.kv_block // self.page_size)
        block_size = block_pages * self.page_size
        begin = jnp.maximum(tiles.positions[:, 0] + 1 - window, 0)
        end = jnp.where(tiles.is_live, tiles.positions + 1, 0).max(axis=1)
        first_block = begin // block_size
        num_blocks = jnp.where(end > 0, -(-end // block_size) - first_block, 0).max()

        def visit(index: jax.Array, softmax: _Softmax) -> _Softmax:
            block = (first_block + index)[:, None]
            columns = block * block_pages + jnp.arange(block_pages)
            numbers = metadata.page_table[tiles.seqs[:, None], columns]
            pages, *scales = (array[layer, numbers] for array in kv_cache)
            if pages.ndim == 6:  # [tiles, pages, kv_heads, columns, page_size, lanes]
                pages = pages.swapaxes(3, 4)
            entries = pages.swapaxes(1, 2).reshape(*pages.shape[:3:2], block_size, -1)
            positions = block * block_size + jnp.arange(block_size)  # [tiles, block_size]
            # A weight of zero does not hide a NaN value, so unused entries are cleared.
            is_used = (positions >= begin[:, None]) & (positions < end[:, None])
            entries = jnp.where(is_used[:, None, :, None], entries, 0)
            entries = jax.lax.bitcast_convert_type(entries, entry_dtype(self))
            keys, values = (half[..., : self.head_dim] for half in jnp.split(entries, 2, axis=-1))
            if scales:
                by_token = jnp.einsum("tphws->wthps", scales[0].view(jnp.float32)).reshape(
                    2, *keys.shape[:-1], 1
                )
                key_scales, value_scales = jnp.where(is_used[None, :, None, :, None], by_token, 0)
                keys, values = keys * key_scales, values * value_scales
            keys, values = keys.astype(self.dtype), values.astype(self.dtype)
            distance = tiles.positions[:, :, None] - positions[:, None, :]
            is_visible = (distance >= 0) & (distance < window)
            return self._add_block(softmax, queries, keys, values, is_visible)

        rows = (*queries.shape[:-1], 1)
        empty = (
            jnp.full(rows, jnp.finfo(jnp.float32).min, jnp.float32),
            jnp.zeros(rows, jnp.float32),
            jnp.zeros(queries.shape, jnp.float32),
        )
        _, total, weighted = jax.lax.fori_loop(0, num_blocks, visit, empty)
        return weighted / total

    def _add_block(
        self,
        softmax: _Softmax,
        queries: jax.Array,  # [tiles, tile_size, kv_heads, group, head_dim]
        keys: jax.Array,  # [tiles, kv_heads, block_size, head_dim]
        values: jax.Array,  # [tiles, kv_heads, block_size, head_dim]
        is_visible: jax.Array,  # [tiles, tile_size, block_size]
    ) -> _Softmax:
        top, total, weighted = softmax
        scores = self.scale * einsum("tqhgd,thkd->tqhgk", queries, keys)
        if self.soft_cap is not None:
            scores = self.soft_cap * jnp.tanh(scores / self.soft_cap)
        scores = jnp.where(is_visible[:, :, None, None, :], scores, -jnp.inf)
        new_top = jnp.maximum(top, scores.max(axis=-1, keepdims=True))
        weights, shrink = jnp.exp(scores - new_top), jnp.exp(top - new_top)
        total = shrink * total + weights.sum(axis=-1, keepdims=True)
        added = einsum("tqhgk,thkd->tqhgd", weights.astype(self.dtype), values)
        return new_top, total, shrink * weighted + added


def _find_tiles(
    metadata: AttentionMetadata,
    counts: jax.Array,  # [seqs]: tiles in each sequence
    numbers: jax.Array,  # [tiles]
    tile_size: int,
) -> _Tiles:
    # Longest first, so that the tiles taken together need about the same number of blocks.
    order = jnp.argsort(-metadata.kv_lens)
    ends = jnp.cumsum(counts[order])
    rank = jnp.minimum((numbers[:, None] >= ends).sum(axis=1), len(order) - 1)
    seqs = order[rank]
    first_token = metadata.query_starts[seqs] + (numbers - ends[rank] + counts[seqs]) * tile_size
    tokens = first_token[:, None] + jnp.arange(tile_size)
    remaining = metadata.query_starts[seqs + 1][:, None] - tokens
    is_live = (remaining > 0) & (numbers < ends[-1])[:, None]
    return _Tiles(seqs, tokens, metadata.kv_lens[seqs][:, None] - remaining, is_live)
