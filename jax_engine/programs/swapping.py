"""Programs that take pages out of the KV cache and put them back, for its host tier."""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct, lax

from jax_engine.kv_cache.layout import CacheArray, KVCacheLayout
from jax_engine.models_flax.context import BuildContext
from jax_engine.models_flax.decoder import Decoder
from jax_engine.models_flax.params.sharding import DEVICE_AXES
from jax_engine.programs.base import Program, State

NO_PAGE = -1  # For a replica that has fewer pages to copy than another.
BUCKETS = (1, 8)
Page = list[jax.Array]  # For each array of the pool, [layers, 1, heads, ...]


@dataclass(frozen=True, kw_only=True)
class _Swap(Program):
    """Copies a bucket of one pool's pages. Each is an array of its own, and stays on its device."""

    uses_kv_cache, input_axes, result_axes = True, DEVICE_AXES, DEVICE_AXES
    direction: ClassVar[str]
    arrays: tuple[CacheArray, ...]
    pool: int

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"{self.direction}_{self.pool}"

    @property
    def page(self) -> list[ShapeDtypeStruct]:
        return [
            ShapeDtypeStruct((array.layers, 1, array.format.kv_heads, *part.shape), part.dtype)
            for array in self.arrays
            for part in array.format.arrays
            if array.pool == self.pool
        ]

    def weights(self, model: Decoder) -> None:
        return None

    def settings(self, model: Decoder, context: BuildContext) -> None:
        return None

    def _places(self) -> list[int]:
        """Of the pool's arrays, among the leaves of the KV caches."""
        pools = [array.pool for array in self.arrays for _ in array.format.arrays]
        return [place for place, pool in enumerate(pools) if pool == self.pool]


class SwapOut(_Swap):
    """Reads pages."""

    direction = "swap_out"

    def inputs(self, size: int) -> tuple[Any, ...]:
        return (ShapeDtypeStruct((size,), jnp.int32),)

    def __call__(
        self, size: int, _: None, state: State, batch: object, ids: jax.Array
    ) -> tuple[State, list[Page]]:
        caches = jax.tree.leaves(state["kv_caches"])
        return {}, [[_read(caches[at], ids[n]) for at in self._places()] for n in range(size)]


class SwapIn(_Swap):
    """Writes pages."""

    direction = "swap_in"

    def inputs(self, size: int) -> tuple[Any, ...]:
        return ShapeDtypeStruct((size,), jnp.int32), [self.page] * size

    def __call__(
        self, size: int, _: None, state: State, batch: object, ids: jax.Array, pages: list[Page]
    ) -> tuple[State, None]:
        caches, structure = jax.tree.flatten(state["kv_caches"])
        for number, page in enumerate(pages):
            for at, part in zip(self._places(), page, strict=True):
                kept = jnp.where(ids[number] == NO_PAGE, _read(caches[at], ids[number]), part)
                # Fused with the write, the read would make XLA copy the whole cache.
                cache, kept = lax.optimization_barrier((caches[at], kept))
                caches[at] = lax.dynamic_update_slice_in_dim(cache, kept, ids[number], 1)
        return {"kv_caches": jax.tree.unflatten(structure, caches)}, None


def swap_programs(layout: KVCacheLayout) -> list[Program]:
    return [
        kind(buckets=BUCKETS, arrays=layout.arrays, pool=pool)
        for pool in range(len(layout.page_bytes))
        for kind in (SwapOut, SwapIn)
    ]


def _read(cache: jax.Array, page: jax.Array) -> jax.Array:  # [layers, pages, ...], []
    return lax.dynamic_slice_in_dim(cache, page, 1, 1)
