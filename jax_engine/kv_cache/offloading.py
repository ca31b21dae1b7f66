"""The prefix cache's tier in host memory: which pages it has, and what each step copies.

A block is copied out soon after it is computed, and not when it is evicted, so no allocation waits
for a copy. A step copies about as many tokens each way as it could compute.
"""

from collections import OrderedDict
from collections.abc import Iterable
from typing import NamedTuple

from jax_engine.kv_cache.config import KVCacheConfig
from jax_engine.kv_cache.page_pool import Block, PagePool


class Swap(NamedTuple):
    """One page's copy. Those to the host go first, and all of them before the step."""

    to_host: bool
    pool: int
    device_page: int
    host_page: int


class HostTier:
    """Mirrors each of the device's pools with one that has the same keys."""

    _reserved: list[int]  # Of each pool, for the sequences whose blocks take several steps to load.

    def __init__(self, config: KVCacheConfig, device_pools: list[PagePool]) -> None:
        self.pools, self._device_pools = [PagePool(n) for n in config.host_pages], device_pools
        self._config = config
        self._unstored = [OrderedDict[bytes, None]() for _ in self.pools]
        self._start_loads()

    def keep(self, pool: int, key: bytes) -> None:
        """Notes that the device has just used this block."""
        if (block := self.pools[pool].cached.get(key)) is not None:
            self.pools[pool].hold(block)
            self.pools[pool].release([block])
        elif key in self._device_pools[pool].cached:
            self._unstored[pool][key] = None

    def drop(self, pool: int, key: bytes) -> None:
        if (block := self.pools[pool].cached.get(key)) is not None:
            self.pools[pool].evict(block)

    def store(self) -> None:
        """Call it before a step's pages are allocated, which may evict these blocks."""
        for number, (host, device) in enumerate(zip(self.pools, self._device_pools, strict=True)):
            budget, keys = self._config.swap_pages[number], self._unstored[number]
            while keys:
                if (block := device.cached.get(key := next(iter(keys)))) is not None:
                    if (budget := budget - len(block.pages)) < 0:
                        break
                    copy = host.allocate(len(block.pages))
                    host.cache(copy, key)
                    host.release([copy])
                    self._add(number, block, copy, to_host=True)
                del keys[key]

    def load(self, wanted: Iterable[tuple[int, bytes]], pages: list[int]) -> bool | None:
        """Copies in the `wanted` blocks, by pool and key, for a sequence that needs `pages`.

        Returns whether the device then has them all, or None if it has no room for the sequence.
        """
        missing, pages = [], list(pages)
        for pool, key in wanted:
            if (block := self._device_pools[pool].cached.get(key)) is None:
                missing.append((pool, key))
            else:
                self._hold(pool, block)
                pages[pool] -= len(block.pages)
        if not self.leaves_room(pages):
            return None
        for pool, key in missing:
            source, device = self.pools[pool].cached[key], self._device_pools[pool]
            if len(source.pages) > self._budgets[pool]:
                self._reserved = [sum(each) for each in zip(self._reserved, pages, strict=True)]
                return False
            self._budgets[pool] -= len(source.pages)
            pages[pool] -= len(source.pages)
            device.cache(block := device.allocate(len(source.pages)), key)
            self._held.append((pool, block))
            self._add(pool, block, source, to_host=False)
        return True

    def leaves_room(self, pages: list[int] | None = None) -> bool:
        """For `pages` more, beside those of the sequences that wait for their blocks."""
        wanted = pages or [0] * len(self.pools)
        pools = zip(self._device_pools, self._reserved, wanted, strict=True)
        return all(pool.num_available >= reserved + more for pool, reserved, more in pools)

    def take_swaps(self) -> tuple[Swap, ...]:
        """Ends a step's scheduling. What it loaded is only cached, so an abort leaks nothing."""
        for pool, block in reversed(self._held):
            self._device_pools[pool].release([block])
        swaps = tuple(self._swaps)
        self._start_loads()
        return swaps

    def reset(self) -> None:
        for pool, keys in zip(self.pools, self._unstored, strict=True):
            pool.evict_all()
            keys.clear()

    def _start_loads(self) -> None:
        self._swaps: list[Swap] = []
        self._held: list[tuple[int, Block]] = []
        self._budgets = list(self._config.swap_pages)
        self._reserved = [0] * len(self.pools)

    def _hold(self, pool: int, block: Block) -> None:
        self._device_pools[pool].hold(block)
        self._held.append((pool, block))

    def _add(self, pool: int, on_device: Block, on_host: Block, *, to_host: bool) -> None:
        pairs = zip(on_device.pages, on_host.pages, strict=True)
        self._swaps += (Swap(to_host, pool, *pair) for pair in pairs)
