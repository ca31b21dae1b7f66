"""The exact cutoff, by a search over the bits of a float: a few in each pass over the logits."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp

_SIGN = -(2**31)
_INFINITY = 0x7F800000


@dataclass(frozen=True)
class XlaCutoff:
    """A `CutoffKernel` for any back end."""

    # A pass weighs 2**bits - 1 candidates. At 4, an accelerator computes for as long as it reads.
    bits: int = 4

    def __call__(
        self, logits: jax.Array, min_p: jax.Array, top_k: jax.Array, top_p: jax.Array
    ) -> jax.Array:
        top = logits.max(axis=-1)

        def with_top_k(floor: jax.Array) -> jax.Array:
            kth = self._highest_floor(logits, lambda own: jnp.ones_like(own, jnp.int32), top_k)
            return jnp.where(top_k > 0, jnp.maximum(floor, kth), floor)

        def with_top_p(floor: jax.Array) -> jax.Array:
            def weigh(own: jax.Array) -> jax.Array:
                return jnp.where(own >= floor[:, None], jnp.exp(own - top[:, None]), 0)

            nucleus = self._highest_floor(logits, weigh, top_p * weigh(logits).sum(axis=-1))
            return jnp.where(top_p < 1, jnp.clip(nucleus, floor, top), floor)

        # One conditional for both, because a GPU asks its host which way each one goes.
        branches = lambda same: same, with_top_k, with_top_p, lambda x: with_top_p(with_top_k(x))
        choice = (top_k > 0).any() + 2 * (top_p < 1).any().astype(jnp.int32)
        return jax.lax.switch(choice, branches, top + jnp.log(min_p))

    def _highest_floor(
        self,
        logits: jax.Array,  # [rows, vocab]
        weigh: Callable[[jax.Array], jax.Array],  # Takes the logits.
        target: jax.Array,  # [rows]
    ) -> jax.Array:  # [rows]
        """The highest value such that the logits that reach it weigh `target` or more, or -inf."""

        def find_digit(index: jax.Array, found: jax.Array) -> jax.Array:
            shift = 32 - self.bits * (index + 1)
            candidates = [found ^ (digit << shift) for digit in range(1, 1 << self.bits)]
            weights = weigh(logits)
            masked = [jnp.where(logits < _as_float(c)[:, None], 0, weights) for c in candidates]
            for candidate, weight in zip(candidates, _sums(masked), strict=True):
                found = jnp.where((weight >= target) & (candidate <= _INFINITY), candidate, found)
            return found

        lowest = jnp.full(len(logits), _SIGN, jnp.int32)
        found = jax.lax.fori_loop(0, 32 // self.bits, find_digit, lowest)
        return _as_float(jnp.maximum(found, ~_INFINITY))


xla_cutoff = XlaCutoff(bits=1)  # A CPU computes more slowly than it reads its cache.


def _sums(arrays: list[jax.Array]) -> list[jax.Array]:
    """Over the last axis."""

    def in_one_operation(arrays: list[jax.Array]) -> list[jax.Array]:
        zeros = [jnp.zeros((), each.dtype) for each in arrays]
        return jax.lax.reduce(arrays, zeros, functools.partial(jax.tree.map, jnp.add), (1,))

    # XLA's GPU back end fuses only a few separate sums, and would read the logits for each few.
    return jax.lax.platform_dependent(
        arrays, cuda=in_one_operation, default=lambda arrays: [each.sum(-1) for each in arrays]
    )


def _as_float(order: jax.Array) -> jax.Array:
    """Maps integers to floats so that order is kept. Both ends of the range are NaN."""
    return jnp.where(order < 0, ~order | _SIGN, order).view(jnp.float32)
