"""Sorts a model's layers into cache groups, and places each in an array of pages.

Where all layers have one page format, the groups share one array and one pool, so memory goes to
whichever needs it. A page then holds a few layers, and a group takes several pages for a block.
Otherwise each group has its own arrays and pool. Recurrent states always do, and come last.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from jax_engine.errors import ModelError
from jax_engine.kv_cache.config import KVCacheGroup

if TYPE_CHECKING:
    import jax

_MOST_PADDING = 0.06  # Of each group's layers.


@dataclass(frozen=True)
class PageFormat:
    """One layer's part of a page, on one device."""

    kv_heads: int
    head_dim: int
    arrays: tuple["jax.ShapeDtypeStruct", ...]  # For one head, as the kernel lays it out.
    is_state: bool = False  # A sequence's recurrent state, and not a block's keys and values.

    @property
    def nbytes(self) -> int:
        return self.kv_heads * sum(array.size * array.dtype.itemsize for array in self.arrays)


class KVCacheSpec(NamedTuple):
    """What one layer stores."""

    format: PageFormat
    window: int | None


class CacheArray(NamedTuple):
    """One `KVCache` on the device, [layers, pages of the pool, ...]."""

    format: PageFormat
    pool: int
    layers: int


class LayerPlace(NamedTuple):
    """Where one layer's keys and values are."""

    array: int
    layer_index: int  # In that array.
    page_table: int  # Each group has one for each page of its blocks.


@dataclass(frozen=True)
class KVCacheLayout:
    """The arrays and groups of a model's cache."""

    arrays: tuple[CacheArray, ...]
    groups: tuple[KVCacheGroup, ...]

    @property
    def has_states(self) -> bool:
        return any(array.format.is_state for array in self.arrays)

    @property
    def page_bytes(self) -> tuple[int, ...]:
        sizes = Counter[int]()
        for array in self.arrays:
            sizes[array.pool] += array.layers * array.format.nbytes
        return tuple(sizes[pool] for pool in sorted(sizes))

    def with_drafter(self, drafter: "KVCacheLayout") -> "KVCacheLayout":
        """Its one group and its arrays come last, with a pool of their own before the states'."""
        pool = self.groups[-1].pool + 1
        own = (x._replace(pool=pool + 1) if x.format.is_state else x for x in self.arrays)
        arrays = *own, *(array._replace(pool=pool) for array in drafter.arrays)
        return KVCacheLayout(arrays, (*self.groups, KVCacheGroup(pool=pool)))


def make_layout(specs: dict[int, KVCacheSpec]) -> tuple[KVCacheLayout, dict[int, LayerPlace]]:
    """Both mappings are by the number of the layer."""
    states = {layer: spec.format for layer, spec in specs.items() if spec.format.is_state}
    specs = {layer: spec for layer, spec in specs.items() if layer not in states}
    if not specs:
        raise ModelError("a model needs at least one attention layer: see 'layer_types'")
    members = defaultdict(list)
    for layer, spec in specs.items():
        members[spec.window].append(layer)
    share_pool = len({spec.format for spec in specs.values()}) == 1
    depth = _layers_per_page([*map(len, members.values())]) if share_pool else len(specs)
    groups: list[KVCacheGroup] = []
    sizes: dict[tuple[PageFormat, int], int] = {}
    places = {}
    for window, layers in members.items():
        pool = 0 if share_pool else len(groups)
        first_table, counts = sum(group.pages_per_block for group in groups), Counter[PageFormat]()
        for layer in layers:
            page = specs[layer].format
            table, index = divmod(counts[page], depth)
            counts[page] += 1
            sizes[page, pool] = max(sizes.get((page, pool), 0), index + 1)
            places[layer] = LayerPlace(list(sizes).index((page, pool)), index, first_table + table)
        groups.append(KVCacheGroup(window, pool, -(-len(layers) // depth)))
    for layer, page in states.items():
        key = page, groups[-1].pool + 1
        sizes[key] = sizes.get(key, 0) + 1
        places[layer] = LayerPlace(list(sizes).index(key), sizes[key] - 1, 0)
    arrays = tuple(CacheArray(*key, layers) for key, layers in sizes.items())
    return KVCacheLayout(arrays, tuple(groups)), places


def _layers_per_page(group_sizes: list[int]) -> int:
    """The most that leaves little padding, because fewer pages mean smaller page tables."""
    return max(
        depth
        for depth in range(1, max(group_sizes) + 1)
        if all(-size % depth <= _MOST_PADDING * size for size in group_sizes)
    )
