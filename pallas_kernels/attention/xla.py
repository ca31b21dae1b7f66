"""Portable attention in plain XLA operations.

Queries are cut into tiles, and loops with data-dependent bounds visit only the tiles and pages
that exist. So the cost follows the true lengths, and not the size of the page table.

A page is [page_size, width], with a key and its value side by side in each row. The TPU and CUDA
kernels extend this one, which also takes their pages, whose rows are padded or cut into columns.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_engine.pallas_kernels.attention.interface import (
    NO_BIAS,
    AttentionKernel,
    AttentionMetadata,
    KVCache,
    NewTokens,
    ScoreBias,
)
from jax_engine.pallas_kernels.numerics import einsum, pad_axis

_CODE_DTYPES = {"fp8": jnp.float8_e4m3fn, "int8": jnp.int8}
_FP8_MAX = 448
_UNIFORM_TILE = 16
_Softmax = tuple[jax.Array, jax.Array, jax.Array]  # Running maximum, total weight, weighted sum.


class _QueryTiles(NamedTuple):
    """Runs of consecutive tokens, each within one sequence."""

    seqs: jax.Array  # [tiles]
    tokens: jax.Array  # [tiles, tile_size]
    positions: jax.Array  # [tiles, tile_size]
    is_live: jax.Array  # [tiles, tile_size]


@dataclass(frozen=True, kw_only=True)
class XlaAttention(AttentionKernel):
    """Paged attention for any back end, and the fallback of the Pallas kernels."""

    query_block: int = 64  # Tokens in a tile of a sequence that has several.
    decode_block: int = 8  # Sequences with one token that are taken together.
    kv_block: int = 128
    has_one_tile_size: bool = False  # Then a token's sums are the same in a decode and a prompt.

    @property
    def name(self) -> str:
        return "xla"

    @property
    def cache_dtype(self) -> np.dtype:
        return self.dtype if self.codes is None else jnp.dtype(_CODE_DTYPES[self.codes])

    def page_formats(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        """For int8, a second array holds the bits of the keys' and values' float32 scales."""
        scales = jax.ShapeDtypeStruct((2, self.page_size), jnp.uint32)
        return (self._page_format(), scales) if self.codes == "int8" else (self._page_format(),)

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
        if new is not None:
            kv_cache = self._store(new, kv_cache, layer, metadata)
        num_tokens, kv_heads = len(queries), kv_cache[0].shape[2]
        grouped = queries.reshape(num_tokens, kv_heads, -1, self.head_dim)
        max_seqs, lengths = len(metadata.kv_lens), metadata.query_lens

        def attend(out: jax.Array, chosen: jax.Array, tile_size: int, together: int) -> jax.Array:
            counts = jnp.where(chosen, -(-lengths // tile_size), 0)

            def visit(index: jax.Array, out: jax.Array) -> jax.Array:
                numbers = index * together + jnp.arange(together)
                tiles = _find_tiles(metadata, counts, numbers, tile_size)
                result = self._attend_tiles(grouped, tiles, kv_cache, layer, metadata, window, bias)
                targets = jnp.where(tiles.is_live, tiles.tokens, num_tokens)
                return out.at[targets].set(result, mode="drop")

            return jax.lax.fori_loop(0, -(-counts.sum() // together), visit, out)

        out = jnp.zeros((*grouped.shape[:-1], self.value_dim), jnp.float32)
        if self.has_one_tile_size:
            out = attend(out, lengths > 0, _UNIFORM_TILE, self.decode_block)
        else:
            out = attend(out, lengths == 1, 1, min(self.decode_block, max_seqs))
        if num_tokens > 1 and not self.has_one_tile_size:
            out = attend(out, lengths > 1, min(self.query_block, num_tokens), 1)
        return out.reshape(num_tokens, -1, self.value_dim), kv_cache

    def _page_format(self) -> jax.ShapeDtypeStruct:
        # On CPU a scatter widens a narrow float array, and so copies it. Integers are left alone.
        bits = jnp.dtype(f"uint{8 * self.cache_dtype.itemsize}")
        return jax.ShapeDtypeStruct((self.page_size, self.num_stored * self.head_dim), bits)

    def _encode(self, new: NewTokens, width: int) -> tuple[jax.Array, jax.Array | None]:
        """Rows [tokens, kv_heads, width], and for int8 their scales [tokens, kv_heads, 1 or 2]."""
        halves, scales = jnp.stack(new, axis=2), None  # [tokens, kv_heads, 1 or 2, head_dim]
        poison = halves - halves  # NaN where an infinity would otherwise become a code.
        if self.codes == "int8":
            top = abs(halves).max(axis=-1)
            scales = jnp.where(top == 0, 1, top / 127) + poison.sum(axis=-1)
            halves = jnp.round(halves / scales[..., None])
        elif self.codes == "fp8":
            halves = jnp.clip(halves, -_FP8_MAX, _FP8_MAX) + poison
        padded = [pad_axis(halves[:, :, which], 2, width // len(new)) for which in range(len(new))]
        return jnp.concatenate(padded, axis=-1).astype(self.cache_dtype), scales

    def _store(
        self, new: NewTokens, kv_cache: KVCache, layer: jax.Array, metadata: AttentionMetadata
    ) -> KVCache:
        """Writes in place. A page may also be cut into columns: [columns, page_size, lanes]."""
        entries = kv_cache[0]
        _, num_pages, kv_heads, *columns, page_size, lanes = entries.shape
        rows, scales = self._encode(new, math.prod(columns) * lanes)
        rows = jax.lax.bitcast_convert_type(rows, entries.dtype)
        place: tuple[Any, ...] = _slot_mapping(metadata, num_pages, kv_heads, page_size)
        if columns:
            pages, heads, slots = (each[..., None] for each in place)
            place = pages, heads, jnp.arange(columns[0]), slots
            rows = rows.reshape(*rows.shape[:2], -1, lanes)
        entries = entries.at[layer, *place].set(rows, mode="drop")
        return entries, *store_scales(scales, kv_cache[1:], layer, metadata)

    def _attend_tiles(
        self,
        grouped: jax.Array,  # [tokens, kv_heads, group, head_dim]
        tiles: _QueryTiles,
        kv_cache: KVCache,
        layer: jax.Array,
        metadata: AttentionMetadata,
        window: jax.Array,
        bias: ScoreBias,
    ) -> jax.Array:  # [tiles, tile_size, kv_heads, group, value_dim]
        queries = grouped[tiles.tokens].astype(self.dtype)
        block_pages = max(1, self.kv_block // self.page_size)
        block_size = block_pages * self.page_size
        begin = jnp.maximum(tiles.positions[:, 0] + 1 - window, 0)
        ends = tiles.positions + 1
        if metadata.ends is not None:
            ends = jnp.maximum(ends, metadata.ends[tiles.tokens])
        end = jnp.where(tiles.is_live, ends, 0).max(axis=1)
        if not self.causal:
            end = jnp.where(end > 0, jnp.minimum(end - 1 + window, metadata.kv_lens[tiles.seqs]), 0)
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
            entries = jax.lax.bitcast_convert_type(entries, self.cache_dtype)
            stored = jnp.split(entries, self.num_stored, axis=-1)
            keys, values = stored[0][..., : self.head_dim], stored[-1][..., : self.value_dim]
            if scales:
                by_token = jnp.einsum("tphws->wthps", scales[0].view(jnp.float32))
                by_token = by_token.reshape(2, *keys.shape[:-1], 1)
                key_scales, value_scales = jnp.where(is_used[None, :, None, :, None], by_token, 0)
                keys, values = keys * key_scales, values * value_scales
            keys, values = keys.astype(self.dtype), values.astype(self.dtype)
            distance = tiles.positions[:, :, None] - positions[:, None, :]
            if self.causal:
                is_reached = positions[:, None, :] < ends[:, :, None]
            else:
                is_reached = is_used[:, None] & (-distance < window)
            is_visible = (is_reached & (distance < window))[:, :, None, None]
            scores = self._scores(queries, keys, distance, bias.by_distance)
            return self._add_block(softmax, jnp.where(is_visible, scores, -jnp.inf), values)

        top = jnp.full((*queries.shape[:-1], 1), jnp.finfo(jnp.float32).min, jnp.float32)
        if bias.sinks is not None:
            top = jnp.broadcast_to(bias.sinks.reshape(1, 1, *top.shape[2:]), top.shape)
        weighted = jnp.zeros((*queries.shape[:-1], self.value_dim), jnp.float32)
        empty = top, jnp.full_like(top, bias.sinks is not None), weighted
        _, total, weighted = jax.lax.fori_loop(0, num_blocks, visit, empty)
        return weighted / total

    def _scores(
        self,
        queries: jax.Array,  # [tiles, tile_size, kv_heads, group, head_dim]
        keys: jax.Array,  # [tiles, kv_heads, block_size, head_dim]
        distance: jax.Array,  # [tiles, tile_size, block_size]
        by_distance: jax.Array | None,
    ) -> jax.Array:  # [tiles, tile_size, kv_heads, group, block_size]
        scores = self.scale * einsum("tqhgd,thkd->tqhgk", queries, keys)
        if self.soft_cap is not None:
            scores = self.soft_cap * jnp.tanh(scores / self.soft_cap)
        if by_distance is None:
            return scores
        added = by_distance.take(by_distance.shape[1] // 2 - distance, axis=1, mode="clip")
        return scores + jnp.moveaxis(added, 0, 2).reshape(scores.shape)

    def _add_block(
        self,
        softmax: _Softmax,
        scores: jax.Array,  # [tiles, tile_size, kv_heads, group, block_size]
        values: jax.Array,  # [tiles, kv_heads, block_size, value_dim]
    ) -> _Softmax:
        top, total, weighted = softmax
        new_top = jnp.maximum(top, scores.max(axis=-1, keepdims=True))
        weights, shrink = jnp.exp(scores - new_top), jnp.exp(top - new_top)
        total = shrink * total + weights.sum(axis=-1, keepdims=True)
        added = einsum("tqhgk,thkd->tqhgd", weights.astype(self.dtype), values)
        return new_top, total, shrink * weighted + added


def store_scales(
    scales: jax.Array | None, arrays: KVCache, layer: jax.Array, metadata: AttentionMetadata
) -> KVCache:
    """Writes `scales` [tokens, kv_heads, 1 or 2] to `arrays`, the KV cache without its first."""
    if scales is None:
        return arrays
    [stored] = arrays
    _, num_pages, kv_heads, _, page_size = stored.shape
    pages, heads, slots = _slot_mapping(metadata, num_pages, kv_heads, page_size)
    # Whole rows are updated, because to set single numbers a TPU would copy the array.
    is_own = (slots[..., None, None] == jnp.arange(page_size)[None, None, None]).astype("uint32")
    cleared = stored.at[layer, pages, heads].multiply(1 - is_own, mode="drop")
    bits = is_own * scales[..., None].view("uint32")
    return (cleared.at[layer, pages, heads].add(bits, mode="drop"),)


def _slot_mapping(
    metadata: AttentionMetadata, num_pages: int, kv_heads: int, page_size: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Indices that broadcast to [tokens, kv_heads]. A padding token's page is out of bounds."""
    pages = metadata.page_table[metadata.token_seqs, metadata.positions // page_size]
    pages = jnp.where(jnp.arange(len(pages)) < metadata.num_tokens, pages, num_pages)
    # The heads are indexed and not sliced: with a slice, the TPU compiler copies the KV cache.
    heads = jnp.arange(kv_heads, dtype=jnp.int32)
    return pages[:, None], heads, metadata.positions[:, None] % page_size


def _find_tiles(
    metadata: AttentionMetadata,
    counts: jax.Array,  # [seqs]: tiles in each sequence
    numbers: jax.Array,  # [tiles]
    tile_size: int,
) -> _QueryTiles:
    # Longest first, so that the tiles taken together need about the same number of blocks.
    order = jnp.argsort(-metadata.kv_lens)
    ends = jnp.cumsum(counts[order])
    rank = jnp.minimum((numbers[:, None] >= ends).sum(axis=1), len(order) - 1)
    seqs = order[rank]
    first_token = metadata.query_starts[seqs] + (numbers - ends[rank] + counts[seqs]) * tile_size
    tokens = first_token[:, None] + jnp.arange(tile_size)
    remaining = metadata.query_starts[seqs + 1][:, None] - tokens
    is_live = (remaining > 0) & (numbers < ends[-1])[:, None]
    return _QueryTiles(seqs, tokens, metadata.kv_lens[seqs][:, None] - remaining, is_live)
