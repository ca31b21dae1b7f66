"""The cutoff by bisection on the bits of a float: 32 masked sums, and exact."""

import jax
import jax.numpy as jnp

_SIGN = -(2**31)
_INFINITY = 0x7F800000


def xla_cutoff(
    logits: jax.Array, min_p: jax.Array, top_k: jax.Array, top_p: jax.Array
) -> jax.Array:
    top = logits.max(axis=-1)

    def with_top_k(floor: jax.Array) -> jax.Array:
        kth = _highest_floor(logits, jnp.int32(1), top_k)
        return jnp.where(top_k > 0, jnp.maximum(floor, kth), floor)

    def with_top_p(floor: jax.Array) -> jax.Array:
        weights = jnp.where(logits >= floor[:, None], jnp.exp(logits - top[:, None]), 0)
        nucleus = _highest_floor(logits, weights, top_p * weights.sum(axis=-1))
        return jnp.where(top_p < 1, jnp.clip(nucleus, floor, top), floor)

    floor = top + jnp.log(min_p)
    floor = jax.lax.cond((top_k > 0).any(), with_top_k, lambda same: same, floor)
    return jax.lax.cond((top_p < 1).any(), with_top_p, lambda same: same, floor)


def _highest_floor(
    logits: jax.Array,  # [rows, vocab]
    weights: jax.Array,  # [rows, vocab] or []
    target: jax.Array,  # [rows]
) -> jax.Array:  # [rows]
    """The highest value such that the logits that reach it weigh `target` or more, else -inf."""

    def try_bit(index: jax.Array, found: jax.Array) -> jax.Array:
        candidate = found ^ (1 << (31 - index))
        reaches = ~(logits < _as_float(candidate)[:, None])
        weight = jnp.where(reaches, weights, 0).sum(axis=-1)
        return jnp.where((weight >= target) & (candidate <= _INFINITY), candidate, found)

    found = jax.lax.fori_loop(0, 32, try_bit, jnp.full(len(logits), _SIGN, jnp.int32))
    return _as_float(jnp.maximum(found, ~_INFINITY))


def _as_float(order: jax.Array) -> jax.Array:
    """Maps integers to floats so that order is kept. Both ends of the range are NaN."""
    return jnp.where(order < 0, ~order | _SIGN, order).view(jnp.float32)
