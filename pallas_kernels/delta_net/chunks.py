"""The delta rule in chunks, as in "Gated Delta Networks" (Yang, Kautz and Hatamizadeh).

A step's tokens are cut into tiles of one size, whatever sequences they belong to. A chunk is a run
of one sequence's tokens within a tile. All that needs no state is computed for every tile at once,
under masks, so the loop over chunks has only three matmuls.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_engine.pallas_kernels.numerics import einsum


class Tokens(NamedTuple):
    """The delta rule's inputs. The leading axes are [tokens], or [tiles, tile_size]."""

    queries: jax.Array  # [..., key_heads, key_dim]
    keys: jax.Array  # [..., key_heads, key_dim]
    values: jax.Array  # [..., key_heads, group, value_dim]
    log_decay: jax.Array  # [..., key_heads, group]
    beta: jax.Array  # [..., key_heads, group]


class Tiles(NamedTuple):
    """What the loop reads. Each array begins with [tiles, key_heads], which `advance` drops."""

    keys: jax.Array  # [tile_size, key_dim]
    readers: jax.Array  # [group, 2 * tile_size, key_dim]: what the updates, then the outputs, read
    updates: jax.Array  # [group, tile_size, value_dim]: if the chunk's state began as zero
    mix: jax.Array  # [group, tile_size, tile_size]: from the updates to the outputs
    decays: jax.Array  # [group, tile_size, tile_size]: from a column's token to a row's
    total_decays: jax.Array  # [group, tile_size]: since the chunk began


def make_tiles(tokens: Tokens, chunks: jax.Array) -> Tiles:
    """`chunks` [tiles, tile_size] numbers each token's chunk. All of `tokens` must be finite."""
    queries, keys = (each.swapaxes(1, 2) for each in tokens[:2])
    values, log_decay, beta = (jnp.moveaxis(each, 1, 3) for each in tokens[2:])
    size = chunks.shape[1]
    is_before = np.tri(size, k=-1, dtype=bool)
    sees = ((chunks[:, :, None] == chunks[:, None]) & ~is_before.T[None])[:, None, None]
    steps = jnp.where(sees, log_decay[..., None, :], 0)
    # Each span is summed by itself: a difference of running sums would lose its small terms.
    spans = einsum("nhgtr,rs->nhgts", steps, jnp.asarray(is_before, jnp.float32))
    decays, total_decays = jnp.where(sees, jnp.exp(spans), 0), jnp.exp(steps.sum(axis=-1))
    overlaps, mix = (
        einsum("nhtk,nhsk->nhts", x, keys)[:, :, None] * decays for x in (keys, queries)
    )
    solve = _inverse(beta[..., None] * overlaps) * beta[..., None, :]
    weighted_keys = einsum("nhgts,nhsk->nhgtk", solve * total_decays[..., None, :], keys)
    readers = jnp.concatenate([weighted_keys, queries[:, :, None] * total_decays[..., None]], 3)
    updates = einsum("nhgts,nhgsv->nhgtv", solve, values)
    return Tiles(keys, readers, updates, mix, decays, total_decays)


def advance(
    tile: Tiles,
    state: jax.Array,  # [key_heads, group, key_dim, value_dim]
    is_own: jax.Array,  # [1, 1, tile_size, 1]: the chunk's rows
    last: jax.Array,  # []: of those
) -> tuple[jax.Array, jax.Array]:
    """Returns the outputs [key_heads, group, tile_size, value_dim], and the state after them."""
    known, recalled = jnp.split(einsum("hgtk,hgkv->hgtv", tile.readers, state), 2, axis=2)
    updates = jnp.where(is_own, tile.updates - known, 0)
    out = recalled + einsum("hgts,hgsv->hgtv", tile.mix, updates)
    added = einsum("htk,hgtv->hgkv", tile.keys, tile.decays[:, :, last, :, None] * updates)
    return out, tile.total_decays[:, :, last, None, None] * state + added


def advance_one(token: Tokens, states: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The same for one token of each of several sequences, whose states are [seqs, ...]."""
    queries, keys = (each[:, :, None, :, None] for each in token[:2])
    decay = jnp.exp(token.log_decay)[..., None]
    # Both sums are over the old state, so that one pass over it gives them.
    known, recalled = (decay * (states * each).sum(axis=3) for each in (keys, queries))
    updates = token.beta[..., None] * (token.values - known)
    out = recalled + (queries * keys).sum(axis=3) * updates
    return out, decay[..., None] * states + keys * updates[..., None, :]


def _inverse(lower: jax.Array) -> jax.Array:  # [..., size, size]
    """Of one plus what is below the diagonal, in blocks that double in size.

    The shorter series of powers overflows where keys repeat.
    """
    size, ones = lower.shape[-1], (1,) * (lower.ndim - 2)
    rows, columns = np.indices((size, size)).reshape(2, *ones, size, size)

    def corners(half: int) -> jax.Array:
        return jnp.where((rows // half == columns // half + 1) & (rows // half % 2 == 1), lower, 0)

    inverse = (rows == columns).astype(np.float32) - corners(1)
    for level in range(1, (size - 1).bit_length()):
        left = einsum("...ij,...jk->...ik", inverse, corners(1 << level))
        inverse -= einsum("...ij,...jk->...ik", left, inverse)
    return inverse
