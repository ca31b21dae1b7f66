"""Writes new tokens into pages shaped [page_size, width], in place."""

import jax
import jax.numpy as jnp

from jax_engine.pallas_kernels.attention.interface import RaggedLayout


def store_tokens(
    pool: jax.Array,  # [layers, pages, kv_heads, page_size, width]
    entries: jax.Array,  # [tokens, kv_heads, width]
    layer: jax.Array,  # []
    layout: RaggedLayout,
) -> jax.Array:
    _, num_pages, kv_heads, page_size, _ = pool.shape
    pages = layout.page_table[layout.token_seqs, layout.positions // page_size]
    is_live = jnp.arange(entries.shape[0]) < layout.num_tokens
    pages = jnp.where(is_live, pages, num_pages)
    slots = layout.positions % page_size
    # The heads are indexed and not sliced: with a slice, the TPU compiler copies the whole pool.
    heads = jnp.arange(kv_heads, dtype=jnp.int32)
    return pool.at[layer, pages[:, None], heads, slots[:, None]].set(entries, mode="drop")
