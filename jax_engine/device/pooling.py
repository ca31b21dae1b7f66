"""Pools each sequence's hidden states into one vector, over as many steps as it takes."""

import jax
import jax.numpy as jnp

from jax_engine.pallas_kernels.attention.interface import RaggedLayout
from jax_engine.pallas_kernels.numerics import product


def pool_sequences(
    pooling: str,
    hidden: jax.Array,  # [tokens, hidden]
    earlier: jax.Array,  # [seqs, hidden]: what the sequences' earlier chunks left
    layout: RaggedLayout,
) -> tuple[jax.Array, jax.Array]:
    """What to keep for the next chunk, and the result if there is none. Both [seqs, hidden]."""
    starts, ends = layout.query_starts[:-1], layout.query_starts[1:]
    lengths = layout.kv_lens[:, None].astype(jnp.float32)
    is_first = (layout.kv_lens == ends - starts)[:, None]
    if pooling == "LAST":
        return earlier, hidden[ends - 1]
    if pooling == "CLS":
        kept = jnp.where(is_first, hidden[starts], earlier)
        return kept, kept

    is_live = jnp.arange(len(hidden)) < layout.num_tokens
    seqs = jnp.where(is_live, layout.token_seqs, len(earlier))
    if pooling == "MAX":
        own = jax.ops.segment_max(hidden, seqs, len(earlier))
        kept = jnp.where(is_first, own, jnp.maximum(own, earlier))
        return kept, kept

    weights = (layout.positions + 1 if pooling == "WEIGHTED_MEAN" else is_live).astype(jnp.float32)
    weights = jnp.where(seqs[None] == jnp.arange(len(earlier))[:, None], weights[None], 0)
    # A weight of zero does not hide a NaN. The trunk has already failed the sequence that has one.
    sums = product("st,th->sh", weights, jnp.where(jnp.isfinite(hidden), hidden, 0))
    kept = sums + jnp.where(is_first, 0, earlier)
    totals = {
        "MEAN": lengths,
        "MEAN_SQRT_LEN": jnp.sqrt(lengths),
        "WEIGHTED_MEAN": lengths * (lengths + 1) / 2,
    }
    return kept, kept / totals[pooling]
