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
    """The pool's second array, if it has one: the bits of the keys' and values' float32 scales."""
    scales = jax.ShapeDtypeStruct((2, kernel.page_size), jnp.uint32)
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

    halves = jnp.stack(new, axis=2)  # [tokens, kv_heads, 2, head_dim]
    poison = halves - halves  # NaN where an infinity would otherwise become a code.
    if kernel.codes == "int8":
        top = abs(halves).max(axis=-1, keepdims=True)
        scale = jnp.where(top == 0, 1, top / 127) + poison.sum(axis=-1, keepdims=True)
        halves = jnp.round(halves / scale)
        # Whole rows are updated, because to set single numbers a TPU would copy the array.
        is_own = (slots[..., None, None] == jnp.arange(page_size)[None, None, None]).astype(
            "uint32"
        )
        cleared = scales[0].at[layer, pages, heads].multiply(1 - is_own, mode="drop")
        scales = [cleared.at[layer, pages, heads].add(is_own * scale.view("uint32"), mode="drop")]
    elif kernel.codes == "fp8":
        halves = jnp.clip(halves, -_FP8_MAX, _FP8_MAX) + poison
    keys, values = (pad_axis(halves[:, :, which], 2, width // 2) for which in (0, 1))
    rows = jnp.concatenate([keys, values], axis=-1).astype(entry_dtype(kernel))
    rows = jax.lax.bitcast_convert_type(rows, entries.dtype)
    return entries.at[layer, pages, heads, slots].set(rows, mode="drop"), *scales
