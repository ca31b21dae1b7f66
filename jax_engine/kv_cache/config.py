"""The groups and pools of a KV cache, and their sizes."""

import bisect
import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Self

# Pools that cannot share pages are sized to fill together with sequences of this many windows.
_TYPICAL_WINDOWS = 4
# The most recurrent states that a sequence needs to start: one to resume, two to save, and its own.
_STATES_AT_START = 5
_SWAPPED_STATES = 2


@dataclass(frozen=True)
class KVCacheGroup:
    """Layers that keep the same positions: all of them, or those in a sliding window."""

    window: int | None = None
    pool: int = 0
    pages_per_block: int = 1


@dataclass(frozen=True, kw_only=True)
class KVCacheConfig:
    """What the cache manager, the batch and the memory plan know of the cache."""

    page_size: int
    max_model_len: int
    max_num_batched_tokens: int
    groups: tuple[KVCacheGroup, ...] = (KVCacheGroup(),)
    num_pages: tuple[int, ...]  # Of each pool.
    page_bytes: tuple[int, ...] = (1,)  # Of each pool, on one device.
    # A sequence that grows past one of these has other keys, and is computed again (LongRoPE).
    recompute_lengths: tuple[int, ...] = ()
    has_states: bool = False  # Whether the last pool is of recurrent states.
    host_pages: tuple[int, ...] = ()  # Of each pool, if the prefix cache has a host tier.

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def max_blocks(self, group: KVCacheGroup, length: int = 0, step_tokens: int = 0) -> int:
        """The most that a sequence holds: for a sliding group, its window and one step."""
        whole = self.blocks_for(length or self.max_model_len)
        if group.window is None:
            return whole
        seen = group.window - 1 + (step_tokens or self.max_num_batched_tokens)
        return min(whole, self.blocks_for(seen - 1) + 1)  # They may start anywhere in a block.

    def pages_for(self, length: int, step_tokens: int = 0) -> list[int]:
        """What one sequence needs of each pool: at most, or in a step that is no prefill."""
        pages = [0] * len(self.page_bytes)
        for group in self.groups if length else ():
            pages[group.pool] += self.max_blocks(group, length, step_tokens) * group.pages_per_block
        if self.has_states and length:
            pages[-1] = 1 if step_tokens else _STATES_AT_START
        return pages

    @functools.cached_property
    def swap_pages(self) -> list[int]:
        """The most of each pool that a step copies to the host, and likewise back."""
        pages, blocks = [0] * len(self.page_bytes), self.blocks_for(self.max_num_batched_tokens)
        for group in self.groups:
            pages[group.pool] += blocks * group.pages_per_block
        return [count or _SWAPPED_STATES for count in pages]

    def with_host_tier(self, budget: int) -> Self:
        """Its pools have the device's proportions."""
        pages = (count * budget // max(self.num_bytes, 1) for count in self.num_pages)
        return replace(self, host_pages=tuple(pages))

    def bytes_for(self, length: int) -> int:
        return self.bytes_of(self.pages_for(length))

    @property
    def num_bytes(self) -> int:
        return self.bytes_of(self.num_pages)

    @property
    def full_length_requests(self) -> Fraction:
        """How many fit at once, when one is in prefill and the others decode."""
        length = self.max_model_len
        pools = zip(self.num_pages, self.pages_for(length), self.pages_for(length, 1), strict=True)
        counts = (1 + Fraction(pages - first, rest) for pages, first, rest in pools if rest)
        return min(counts, default=Fraction(0))

    @property
    def num_tokens(self) -> int:
        """In such requests."""
        blocks = self.full_length_requests * self.blocks_for(self.max_model_len)
        return math.floor(blocks) * self.page_size

    def resized(self, budget: int, least_length: int = 0) -> Self:
        """With pools of `budget` bytes in all, and `max_model_len` lowered to what they hold."""
        if self.has_states:
            return self._resized_with_states(budget, least_length)
        lengths = range(self.page_size, self.max_model_len + self.page_size, self.page_size)
        blocks = bisect.bisect_right(lengths, budget, key=self.bytes_for)
        length = min(self.max_model_len, blocks * self.page_size)
        pages = self.pages_for(length)
        window = max(group.window or 1 for group in self.groups)
        typical = self.pages_for(min(_TYPICAL_WINDOWS * window, self.max_model_len), 1)
        # A pool takes no more than it has now, unless it is the last, which takes what is left.
        order = sorted(range(len(pages)), key=lambda pool: self.num_pages[pool] / typical[pool])
        for pool in order:
            extra = (budget - self.bytes_of(pages)) * typical[pool] // self.bytes_of(typical)
            is_last = pool == order[-1]
            pages[pool] += extra if is_last else min(extra, self.num_pages[pool] - pages[pool])
            typical[pool] = 0
        return replace(self, max_model_len=length, num_pages=tuple(pages))

    def _resized_with_states(self, budget: int, least_length: int) -> Self:
        """States take half, as far as they can use it and attention can spare it."""
        (*pages, most), (*sizes, size) = self.num_pages, self.page_bytes
        attention = replace(self, has_states=False, num_pages=(*pages,), page_bytes=(*sizes,))
        half = max(budget // 2, budget - attention.num_bytes)
        share = min(half, budget - attention.bytes_for(least_length))
        states = min(max(share // size, _STATES_AT_START), most, budget // size)
        attention = attention.resized(budget - states * size)
        length = attention.max_model_len if states >= _STATES_AT_START else 0
        return replace(self, max_model_len=length, num_pages=(*attention.num_pages, states))

    def bytes_of(self, pages: Iterable[int]) -> int:
        return sum(count * size for count, size in zip(pages, self.page_bytes, strict=True))
