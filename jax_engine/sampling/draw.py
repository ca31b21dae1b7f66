"""Draws a token from each row's softmax, with noise that depends only on its key and position.

The draw is the Gumbel-max trick in two rounds: first a group of neighbouring ids, by the group's
total probability, then a token within it. That is exact, and needs a few hundred random numbers
in place of one for each token. Unlike a search of the cumulative sum, it also gives the same token
when the logits move by a rounding error, unless two candidates all but tie.
"""

import functools

import jax
import jax.numpy as jnp
from jax.extend.random import threefry_2x32

from jax_engine.pallas_kernels.numerics import ceil_div

GROUP = 256


def draw(
    logits: jax.Array,  # [rows, vocab]
    key_high: jax.Array,  # [rows]
    key_low: jax.Array,  # [rows]
    positions: jax.Array,  # [rows]
    is_greedy: jax.Array,  # [rows]: these take the first of their largest logits
) -> jax.Array:  # [rows]
    grouped = _in_groups(logits)
    groups = grouped.shape[1]
    noise = jax.vmap(functools.partial(_gumbel, count=groups + GROUP))(key_high, key_low, positions)
    noise = jnp.where(is_greedy[:, None], 0, noise)

    group_tops = grouped.max(axis=-1)
    masses = jnp.exp(grouped - group_tops.max(axis=-1)[:, None, None]).sum(axis=-1)
    group_scores = jnp.where(is_greedy[:, None], group_tops, jnp.log(masses))
    return _pick(grouped, group_scores + noise[:, :groups], noise[:, groups:])


def likeliest(logits: jax.Array) -> jax.Array:  # [rows, vocab] -> [rows]
    """The argmax, in two rounds as well: a plain maximum is several times faster on CPU."""
    grouped = _in_groups(logits)
    return _pick(grouped, grouped.max(axis=-1), 0)


def largest(logits: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """`lax.top_k` of [rows, vocab], without sorting it all: they lie in the `count` best groups."""
    grouped = _in_groups(logits)
    if not 0 < count < grouped.shape[1]:
        return jax.lax.top_k(logits, count)
    # In the order of their ids, which decides between equal logits.
    groups = jnp.sort(jax.lax.top_k(grouped.max(axis=-1), count)[1], axis=-1)
    members = grouped[jnp.arange(len(logits))[:, None], groups].reshape(len(logits), -1)
    values, places = jax.lax.top_k(members, count)
    return values, jnp.take_along_axis(groups, places // GROUP, axis=-1) * GROUP + places % GROUP


def _in_groups(logits: jax.Array) -> jax.Array:  # [rows, vocab] -> [rows, groups, GROUP]
    padded = jnp.pad(logits, [(0, 0), (0, -logits.shape[1] % GROUP)], constant_values=-jnp.inf)
    return padded.reshape(len(logits), -1, GROUP)


def _pick(grouped: jax.Array, group_scores: jax.Array, member_noise: jax.Array | int) -> jax.Array:
    group = jnp.argmax(group_scores, axis=-1)
    member = jnp.argmax(grouped[jnp.arange(len(grouped)), group] + member_noise, axis=-1)
    return (group * GROUP + member).astype(jnp.int32)


def _gumbel(high: jax.Array, low: jax.Array, position: jax.Array, count: int) -> jax.Array:
    # The bare hash, because what jax.random makes of a key depends on global settings.
    pairs = ceil_div(count, 2)
    counters = jnp.concatenate([jnp.full(pairs, position), jnp.arange(pairs)]).astype(jnp.uint32)
    bits = threefry_2x32((high.view(jnp.uint32), low.view(jnp.uint32)), counters)[:count]
    uniform = ((bits >> 9).astype(jnp.float32) + 0.5) * 2.0**-23  # Never 0 or 1.
    return -jnp.log(-jnp.log(uniform))
