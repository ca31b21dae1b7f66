"""The cache group of recurrent layers. A page is one sequence's state after some position.

A state cannot be cut back, so a prefix hit needs one that was saved at that very block. A step
saves one by writing it to a page of its own; nothing is copied. docs/memory.md says where.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from jax_engine.kv_cache.config import KVCacheConfig
from jax_engine.kv_cache.offloading import HostTier
from jax_engine.kv_cache.page_pool import Block, PagePool

NO_PAGE = -1
# A chat template's last few tokens, such as <think>, are gone from the next turn's prompt.
_TEMPLATE_TOKENS = 8
_SPACED_SAVES, _LEAST_SPACING = 8, 64


class State(NamedTuple):
    """The state after `position` tokens."""

    position: int
    block: Block | None  # None is zeros.


@dataclass(eq=False, slots=True, kw_only=True)
class StateTable:
    """One running sequence's states."""

    own: list[Block]  # Steps overwrite these. With two, the latest step can be taken back.
    saved: dict[int, Block]  # By position. Held until they are committed, and no step reads them.
    before: State  # The latest step.
    after: State
    num_committed: int  # Positions.
    # Where saving is worth a spare page: at these, and at every block from `output_start` on.
    spaced: range = range(0)
    output_start: int | None = None
    awaited: dict[int, bytes] = field(default_factory=dict)  # Keys of the saves that are certain.
    guesses: set[int] = field(default_factory=set)  # The spaced saves that it has made.
    last_output_save: Block | None = None
    targets: dict[int, int] = field(default_factory=dict)  # Of the latest step: pages by position.

    @property
    def source(self) -> int:
        return NO_PAGE if self.before.block is None else self.before.block.pages[0]

    def rewind(self, position: int) -> int:
        """The last position, up to this one, from which the sequence can go on."""
        if position < self.after.position:
            assert len(self.own) == 2
            self.after = self.before
        return self.after.position


class RecurrentGroup:
    """Gives each running sequence a state, and saves some for the prefix cache."""

    tag = b""  # It has a pool to itself.

    def __init__(self, config: KVCacheConfig, pool: PagePool, host: HostTier | None = None) -> None:
        self.pool, self._page_size, self._num_pages = pool, config.page_size, config.num_pages[-1]
        self._host, self.pool_number = host, len(config.num_pages) - 1
        self._in_progress: dict[bytes, StateTable] = {}

    def longest_hit(self, hashes: list[bytes], limit: int) -> int:
        return next((n for n in range(limit, 0, -1) if hashes[n - 1] in self.pool.cached), 0)

    def is_saving(self, hashes: list[bytes]) -> bool:
        """Whether a running sequence is on its way to save the state after one of these blocks."""
        return not self._in_progress.keys().isdisjoint(hashes)

    def resume(
        self,
        hashes: list[bytes] | None,  # None if the sequence shares nothing.
        start: int,
        shared: int,  # The tokens that attention has in the cache, and so another prompt had.
        length: int,
        *,
        may_pause: bool,
    ) -> StateTable | None:
        """None if there are too few pages."""
        size, pool = self._page_size, self.pool
        last = (length - 1 - _TEMPLATE_TOKENS) // size * size if hashes else 0
        certain = {position for position in (min(shared, last), last) if position > start}
        hit = pool.cached[hashes[start // size - 1]] if hashes and start else None
        if pool.num_available < 1 + may_pause + len(certain) + bool(hit and not hit.ref_count):
            return None
        if hit is not None:
            pool.hold(hit)
            if self._host is not None and hit.key is not None:
                self._host.keep(self.pool_number, hit.key)
        table = StateTable(
            own=[pool.allocate(1) for _ in range(1 + may_pause)],
            saved=({start: hit} if hit else {}) | {each: pool.allocate(1) for each in certain},
            before=State(start, hit),
            after=State(start, hit),
            num_committed=start,
        )
        if hashes is not None:
            spacing = -(-max(length // _SPACED_SAVES, _LEAST_SPACING) // size) * size
            table.spaced, table.output_start = range(spacing, last, spacing), length
            table.awaited = {position: hashes[position // size - 1] for position in certain}
            for key in table.awaited.values():
                self._in_progress.setdefault(key, table)
        return table

    def advance(self, table: StateTable, end: int) -> None:
        """Chooses the pages that the step up to `end` writes. Drafts after it are not stored."""
        table.before = start, source = table.after
        if table.saved:
            self._release_saved(table)
        if table.output_start is not None and (boundary := end - end % self._page_size) > start:
            wanted = [position for position in table.spaced if start < position <= end]
            for position in [*wanted, boundary] if boundary >= table.output_start else wanted:
                # In a pool that is nearly all held, these would push out a system prompt's state.
                if position not in table.saved and 2 * self.pool.num_available > self._num_pages:
                    table.saved[position] = self.pool.allocate(1)
                    table.guesses.update({position}.intersection(wanted))
        blocks = {at: block for at, block in table.saved.items() if start < at <= end}
        own = table.own[-1] if source is table.own[0] else table.own[0]
        table.after = State(end, blocks.setdefault(end, own))
        table.targets = {position: block.pages[0] for position, block in blocks.items()}

    def commit(self, table: StateTable, hashes: list[bytes], end: int) -> None:
        for position, block in sorted(table.saved.items()):
            if table.num_committed < position <= end:
                self.pool.cache(block, key := hashes[position // self._page_size - 1])
                if self._host is not None:
                    self._host.keep(self.pool_number, key)
                self._stop_awaiting(table, position)
                if table.output_start is not None and position >= table.output_start:
                    if table.last_output_save is not None:
                        self._forget(table.last_output_save)
                    table.last_output_save = block
        table.num_committed = end
        self._release_saved(table)

    def release(self, table: StateTable) -> None:
        for position in list(table.saved):
            self._stop_awaiting(table, position)
            self._release(table, position)
        self.pool.release(table.own)

    def _forget(self, block: Block) -> None:
        if self._host is not None and block.key is not None:
            self._host.drop(self.pool_number, block.key)
        self.pool.evict(block)

    def _release_saved(self, table: StateTable) -> None:
        for position in list(table.saved):
            if position <= table.num_committed and position < table.before.position:
                self._release(table, position)

    def _release(self, table: StateTable, position: int) -> None:
        self.pool.release([block := table.saved.pop(position)])
        if position in table.guesses:
            self.pool.evict_first(block)

    def _stop_awaiting(self, table: StateTable, position: int) -> None:
        if (key := table.awaited.pop(position, None)) and self._in_progress.get(key) is table:
            del self._in_progress[key]
