"""Pages shaped [page_size, width], with a key and its value side by side in each row."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_engine.pallas_kernels.attention.interface import (
    AttentionKernel,
    AttentionMetadata,
    KVCache,
    NewTokens,
)
from jax_engine.pallas_kernels.numerics import pad_axis

_CODE_DTYPES = {"fp8": jnp.float8_e4m3fn, "int8": jnp.int8}
_FP8_MAX = 448


def entry_dtype(kernel: AttentionKernel) -> np.dtype:
    return kernel.dtype if kernel.codes is None else jnp.dtype(_CODE_DTYPES[kernel.codes])


def scale_formats(kernel: AttentionKernel) -> tuple[jax.ShapeDtypeStruct, ...]:
    """The pool's second array, if it has one: the bits of the keys' and values' float32 scales."""
    scales = jax.ShapeDtypeStruct((2, kernel.page_size), jnp.uint32)
    return (scales,) if kernel.codes == "int8" else ()


def encode(
    kernel: AttentionKernel, new: NewTokens, width: int
) -> tuple[jax.Array, jax.Array | None]:
    """Rows [tokens, kv_heads, width], and for int8 their scales [tokens, kv_heads, 2]."""
    halves, scales = jnp.stack(new, axis=2), None  # [tokens, kv_heads, 2, head_dim]
    poison = halves - halves  # NaN where an infinity would otherwise become a code.
    if kernel.codes == "int8":
        top = abs(halves).max(axis=-1)
        scales = jnp.where(top == 0, 1, top / 127) + poison.sum(axis=-1)
        halves = jnp.round(halves / scales[..., None])
    elif kernel.codes == "fp8":
        halves = jnp.clip(halves, -_FP8_MAX, _FP8_MAX) + poison
    keys, values = (pad_axis(halves[:, :, which], 2, width // 2) for which in (0, 1))
    return jnp.concatenate([keys, values], axis=-1).astype(entry_dtype(kernel)), scales


def store_tokens(
    kernel: AttentionKernel,
    new: NewTokens,
    kv_cache: KVCache,
    layer: jax.Array,
    metadata: AttentionMetadata,
) -> KVCache:
    """Writes in place. A page may also be cut into columns: [columns, page_size, lanes]."""
    entries = kv_cache[0]
    _, num_pages, kv_heads, *columns, page_size, lanes = entries.shape
    rows, scales = encode(kernel, new, math.prod(columns) * lanes)
    rows = jax.lax.bitcast_convert_type(rows, entries.dtype)
    place: tuple[Any, ...] = _places(metadata, num_pages, kv_heads, page_size)
    if columns:
        pages, heads, slots = (each[..., None] for each in place)
        place = pages, heads, jnp.arange(columns[0]), slots
        rows = rows.reshape(*rows.shape[:2], -1, lanes)
    entries = entries.at[layer, *place].set(rows, mode="drop")
    return entries, *store_scales(scales, kv_cache[1:], layer, metadata)


def store_scales(
    scales: jax.Array | None, arrays: KVCache, layer: jax.Array, metadata: AttentionMetadata
) -> KVCache:
    """`arrays` is the pool without its first."""
    if scales is None:
        return arrays
    [stored] = arrays
    _, num_pages, kv_heads, _, page_size = stored.shape
    pages, heads, slots = _places(metadata, num_pages, kv_heads, page_size)
    # Whole rows are updated, because to set single numbers a TPU would copy the array.
    is_own = (slots[..., None, None] == jnp.arange(page_size)[None, None, None]).astype("uint32")
    cleared = stored.at[layer, pages, heads].multiply(1 - is_own, mode="drop")
    bits = is_own * scales[..., None].view("uint32")
    return (cleared.at[layer, pages, heads].add(bits, mode="drop"),)


def _places(
    metadata: AttentionMetadata, num_pages: int, kv_heads: int, page_size: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Indices that broadcast to [tokens, kv_heads]. A padding token's page is outside the pool."""
    pages = metadata.page_table[metadata.token_seqs, metadata.positions // page_size]
    pages = jnp.where(jnp.arange(len(pages)) < metadata.num_tokens, pages, num_pages)
    # The heads are indexed and not sliced: with a slice, the TPU compiler copies the whole pool.
    heads = jnp.arange(kv_heads, dtype=jnp.int32)
    return pages[:, None], heads, metadata.positions[:, None] % page_size
