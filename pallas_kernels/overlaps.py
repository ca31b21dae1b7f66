"""Turns ragged ranges of rows into a list of work items, for a kernel's grid."""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class Overlaps(NamedTuple):
    """The pairs of a range and a block of rows that meet, in order. The rest are zero."""

    total: jax.Array  # []
    ranges: jax.Array  # [most]
    blocks: jax.Array  # [most]


def find_overlaps(
    starts: jax.Array,  # [ranges]
    ends: jax.Array,  # [ranges]: a range that ends at its start is left out
    block_size: int,
    most: int,
) -> Overlaps:
    first_blocks = starts // block_size
    counts = jnp.where(ends > starts, -(-ends // block_size) - first_blocks, 0)
    totals, items = jnp.cumsum(counts), jnp.arange(most, dtype=jnp.int32)[:, None]
    # Sums under a mask, because a gather is slow on a TPU.
    is_own = (items >= (totals - counts)[None]) & (items < totals[None])
    numbers = jnp.arange(len(starts), dtype=jnp.int32)[None]
    ranges, blocks = (
        jnp.where(is_own, values, 0).sum(axis=1, dtype=jnp.int32)
        for values in (numbers, items + (first_blocks - totals + counts)[None])
    )
    return Overlaps(totals[-1], ranges, blocks)
