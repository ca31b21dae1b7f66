"""Each kind of group decides which blocks a sequence needs, and so which prefixes it can resume."""

from array import array
from dataclasses import dataclass

from jax_engine.kv_cache.config import KVCacheConfig
from jax_engine.kv_cache.page_pool import Block, PagePool

_SKIPPED = Block(array("i"))


@dataclass(slots=True)
class BlockTable:
    """One sequence's blocks in one group."""

    blocks: list[Block]  # By position.
    first: int  # It does not hold those before this one.
    pages: "array[int]"  # For the batch: a ring, with block `n` at `n % max_blocks`.


class FullAttentionGroup:
    """Keeps every position."""

    def __init__(self, config: KVCacheConfig, index: int, pools: list[PagePool]) -> None:
        self.spec = spec = config.groups[index]
        self.pool, self.pool_number, self.page_size = pools[spec.pool], spec.pool, config.page_size
        self.max_blocks = config.max_blocks(spec)
        self.tag = bytes(index)  # Groups may share a pool, so a key is a hash and this.

    def first_block(self, position: int) -> int:
        """Of those that the token at `position` attends to."""
        return 0

    def capacity(self, table: BlockTable) -> int:
        """The length up to which the table needs no change."""
        return len(table.blocks) * self.page_size

    def longest_hit(self, hashes: list[bytes], limit: int) -> int:
        """The most blocks, up to `limit`, after which a sequence can go on from the cache."""
        cached, tag = self.pool.cached, self.tag
        return next((n for n in range(limit) if hashes[n] + tag not in cached), limit)

    def resume(self, hashes: list[bytes], hit: int) -> BlockTable:
        first = self.first_block(hit * self.page_size)
        padding = [0] * (min(first, self.max_blocks) * self.spec.pages_per_block)
        table = BlockTable([_SKIPPED] * first, first, array("i", padding))
        for digest in hashes[first:hit]:
            self.pool.hold(block := self.pool.cached[digest + self.tag])
            self.append(table, block)
        return table

    def append(self, table: BlockTable, block: Block) -> None:
        size = self.spec.pages_per_block
        start = len(table.blocks) % self.max_blocks * size
        table.pages[start : start + size] = block.pages
        table.blocks.append(block)


class SlidingWindowGroup(FullAttentionGroup):
    """Keeps only the positions that later tokens can still see."""

    def first_block(self, position: int) -> int:
        return max(0, position - self._reach) // self.page_size

    def capacity(self, table: BlockTable) -> int:
        return min(super().capacity(table), (table.first + 1) * self.page_size + self._reach)

    def longest_hit(self, hashes: list[bytes], limit: int) -> int:
        for n in reversed(range(limit)):
            if n < self.first_block(limit * self.page_size):
                break
            if hashes[n] + self.tag not in self.pool.cached:
                limit = n
        return limit

    @property
    def _reach(self) -> int:
        assert self.spec.window is not None
        return self.spec.window - 1
