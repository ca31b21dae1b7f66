"""Pages shaped [page_size, width], with a key and its value side by side in each row."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_engine.pallas_kernels.attention.interface import (
    AttentionKernel,
    NewTokens,
    Pool,
    RaggedLayout,
)
from jax_engine.pallas_kernels.numerics import pad_axis

_CODE_DTYPES = {"fp8": jnp.float8_e4m3fn, "int8": jnp.int8}
_FP8_MAX = 448


def entry_dtype(kernel: AttentionKernel) -> np.dtype:
    return kernel.dtype if kernel.codes is None else jnp.dtype(_CODE_DTYPES[kernel.codes])


def scale_formats(kernel: AttentionKernel) -> tuple[jax.ShapeDtypeStruct, ...]:
    """The pool's second array, if it has one: the keys' scales, and the values'."""
    scales = jax.ShapeDtypeStruct((2, kernel.page_size), jnp.float32)
    return (scales,) if kernel.codes == "int8" else ()


def store_tokens(
    kernel: AttentionKernel, new: NewTokens, pool: Pool, layer: jax.Array, layout: RaggedLayout
) -> Pool:
    """Writes in place."""
    entries, *scales = pool
    _, num_pages, kv_heads, page_size, width = entries.shape
    pages = layout.page_table[layout.token_seqs, layout.positions // page_size]
    is_live = jnp.arange(len(pages)) < layout.num_tokens
    pages = jnp.where(is_live, pages, num_pages)[:, None]
    slots = layout.positions[:, None] % page_size
    # The heads are indexed and not sliced: with a slice, the TPU compiler copies the whole pool.
    heads = jnp.arange(kv_heads, dtype=jnp.int32)

    halves = []
    for which, half in enumerate(new):
        if kernel.codes == "int8":
            top = abs(half).max(axis=-1)
            scale = jnp.where(top == 0, 1, top / 127) + (half - half).sum(axis=-1)  # Keeps a NaN.
            scales = [scales[0].at[layer, pages, heads, which, slots].set(scale, mode="drop")]
            half = jnp.round(half / scale[..., None])
        elif kernel.codes == "fp8":
            half = jnp.clip(half, -_FP8_MAX, _FP8_MAX) + (half - half)
        halves.append(pad_axis(half, 2, width // 2))
    rows = jnp.concatenate(halves, axis=-1).astype(entry_dtype(kernel))
    rows = jax.lax.bitcast_convert_type(rows, entries.dtype)
    return entries.at[layer, pages, heads, slots].set(rows, mode="drop"), *scales
