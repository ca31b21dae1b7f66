from array import array
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(eq=False, slots=True)
class Block:
    """The pages that hold one group's keys and values for `page_size` positions."""

    pages: "array[int]"  # Empty once it is evicted.
    ref_count: int = 1
    key: bytes | None = None  # In the prefix cache.
    is_drafted: bool = False  # Whether a draft model has filled it. It does so only when it drafts.


class PagePool:
    """Hands out pages in blocks. A cached block that nothing holds is evicted if pages run out."""

    def __init__(self, num_pages: int) -> None:
        self.num_available = num_pages  # Free, or in a block that can be evicted.
        self.cached: dict[bytes, Block] = {}
        self._free = array("i", reversed(range(num_pages)))
        self._evictable: OrderedDict[Block, None] = OrderedDict()  # Least recently used first.

    def allocate(self, size: int) -> Block:
        while len(self._free) < size:
            self.evict(next(iter(self._evictable)))
        block = Block(self._free[-size:])
        del self._free[-size:]
        self.num_available -= size
        return block

    def hold(self, block: Block) -> None:
        if not block.ref_count:
            del self._evictable[block]
            self.num_available -= len(block.pages)
        block.ref_count += 1

    def release(self, blocks: Iterable[Block], *, keep: bool = False) -> None:
        """With `keep`, a block that has no key yet keeps its content too, until it is evicted."""
        for block in blocks:
            block.ref_count -= 1
            if not block.ref_count:
                self.num_available += len(block.pages)
                if keep or block.key is not None:
                    self._evictable[block] = None
                else:
                    self._reclaim(block)

    def cache(self, block: Block, key: bytes) -> None:
        if block.pages and key not in self.cached:
            self.cached[key], block.key = block, key

    def evict(self, block: Block) -> None:
        """Takes it out of the prefix cache. Sequences that hold it keep it."""
        if block.key is not None:
            del self.cached[block.key]
            block.key = None
        if block in self._evictable:
            del self._evictable[block]
            self._reclaim(block)

    def evict_first(self, block: Block) -> None:
        """Counts it as the least recently used, if nothing holds it."""
        if block in self._evictable:
            self._evictable.move_to_end(block, last=False)

    def evict_all(self) -> None:
        for block in [*self.cached.values(), *self._evictable]:
            self.evict(block)

    def _reclaim(self, block: Block) -> None:
        self._free.extend(block.pages)
        del block.pages[:]
