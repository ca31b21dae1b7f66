"""The KV cache manager, and the part of a sequence that it works on."""

import hashlib
import sys
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field

from jax_engine.kv_cache.config import KVCacheConfig
from jax_engine.kv_cache.groups import BlockTable, FullAttentionGroup, SlidingWindowGroup
from jax_engine.kv_cache.offloading import HostTier
from jax_engine.kv_cache.page_pool import PagePool
from jax_engine.kv_cache.states import RecurrentGroup, StateTable


@dataclass(eq=False, slots=True, kw_only=True)
class PagedSequence:
    """Tokens, and the blocks that hold their keys and values."""

    # The prompt, then the output that has been read from the device. The garbage collector would
    # walk every entry of a list, in each sequence that waits.
    tokens: "array[int]"
    cache_salt: str | None = None  # Only sequences with the same one share blocks.
    adapter_digest: str | None = None  # Likewise.
    # By where each starts. Every image has the same placeholder tokens.
    image_digests: dict[int, bytes] = field(default_factory=dict)
    # Set for the `n` samples of a prompt, which share its blocks even without prefix caching.
    parent_id: str | None = None
    may_pause: bool = False  # Whether the scheduler may take back a step in flight.

    # Only the manager writes these.
    block_tables: tuple[BlockTable, ...] = ()  # For each group, while it runs.
    states: StateTable | None = None  # While it runs, in a model with recurrent layers.
    num_shared: int = 0  # The tokens that attention had in the prefix cache, when it last looked.
    block_hashes: list[bytes] = field(default_factory=list)
    num_committed: int = 0  # Blocks that have been offered to the prefix cache.
    capacity: int = 0  # Up to this length, `allocate` has nothing to do.
    valid_length: int = sys.maxsize  # Past this length, it must be computed again.


def block_hash(previous: bytes, tokens: "array[int]") -> bytes:
    """Names a full block by all the tokens up to its end. No prompt can be made to collide."""
    return hashlib.sha256(previous + tokens.tobytes()).digest()


class KVCacheManager:
    """Gives sequences their pages in every group, and keeps the prefix cache."""

    def __init__(self, config: KVCacheConfig, *, prefix_caching: bool) -> None:
        self.config, self.prefix_caching = config, prefix_caching
        self._pools = [PagePool(count) for count in config.num_pages]
        self._groups = _attention_groups(config, self._pools)
        self.host = host = HostTier(config, self._pools) if config.host_pages else None
        self.recurrent = None
        if config.has_states:
            self.recurrent = RecurrentGroup(config, self._pools[-1], host)
        self._host_groups: list[FullAttentionGroup | RecurrentGroup] = []
        if host is not None:
            self._host_groups += _attention_groups(config, host.pools)
            self._host_groups += [RecurrentGroup(config, host.pools[-1])] * config.has_states
        self._in_progress: dict[bytes, PagedSequence] = {}  # Blocks that are being computed.

    @property
    def num_used_pages(self) -> int:
        return sum(self.config.num_pages) - sum(pool.num_available for pool in self._pools)

    def match(self, seq: PagedSequence, limit: int) -> int | None:
        """How many tokens, up to `limit`, every group has in the prefix cache.

        None if it should wait, for the host's blocks or for those that another is computing.
        """
        self._set_valid_length(seq)
        if not (limit and self._shares(seq)):
            return 0
        hashes, most = self._hashes(seq), limit // self.config.page_size
        if self.host is not None and self._load(self.host, seq, most) is False:
            return None
        hit = shared = _common_hit(self._groups, hashes, most)
        if hit < most and hashes[hit] in self._in_progress:
            return None
        if self.recurrent is not None:
            hit = _common_hit([*self._groups, self.recurrent], hashes, shared)
            if self.recurrent.is_saving(hashes[hit:shared]):
                return None
            seq.num_shared = shared * self.config.page_size
        return hit * self.config.page_size

    def count_shared(self, seq: PagedSequence, queued: set[bytes]) -> int:
        """About how many of its blocks are here or on their way, for routing."""
        self._set_valid_length(seq)
        hashes = self._hashes(seq) if self._shares(seq) else []
        if hashes and hashes[-1] in queued:
            return len(hashes)
        hit = _common_hit(self._groups, hashes, len(hashes))
        if self.host is not None:
            hit = max(hit, _common_hit(self._host_groups, hashes, len(hashes)))
        return next(
            (n for n in range(hit, len(hashes)) if hashes[n] not in self._in_progress), len(hashes)
        )

    def allocate(self, seq: PagedSequence, start: int, length: int) -> bool:
        """Makes room for positions `start` to `length`, unless there are too few pages.

        For a sequence that has no blocks, `start` is what `match` has just returned. A sliding
        group frees the blocks that `start` no longer sees, and makes room for one step at most.
        """
        if seq.block_tables:
            self._slide(seq, start)
            return self._extend(seq, length)
        seq.num_committed = hit = start // self.config.page_size
        seq.block_tables = tuple(group.resume(seq.block_hashes, hit) for group in self._groups)
        has_pages = self._extend(seq, length) and self._resume_states(seq, start)
        if not (has_pages and (self.host is None or self.host.leaves_room())):
            self._release(seq)
            return False
        for digest in seq.block_hashes[hit:]:
            self._in_progress.setdefault(digest, seq)
        return True

    def commit(self, seq: PagedSequence, end: int) -> None:
        """The positions up to `end` have come back finite, so others may now use their blocks."""
        full = end // self.config.page_size
        if seq.num_committed < full and seq.block_tables and self._shares(seq):
            hashes = self._hashes(seq)
            for index in range(seq.num_committed, full):
                self._in_progress.pop(hashes[index], None)
                for group, table in zip(self._groups, seq.block_tables, strict=True):
                    group.pool.cache(table.blocks[index], key := hashes[index] + group.tag)
                    if self.host is not None:
                        self.host.keep(group.pool_number, key)
            seq.num_committed = full
            if self.recurrent and seq.states:
                self.recurrent.commit(seq.states, hashes, end)

    def free(self, seq: PagedSequence, *, tainted: bool = False) -> None:
        """A tainted sequence leaves nothing in the prefix cache, even if it was preempted."""
        for group in filter(None, [*self._groups, self.recurrent]) if tainted else ():
            for digest in seq.block_hashes:
                if block := group.pool.cached.get(digest + group.tag):
                    group.pool.evict(block)
                if self.host is not None:
                    self.host.drop(group.pool_number, digest + group.tag)
        if self.host is not None and not tainted:
            for group, table in zip(self._groups, seq.block_tables, strict=False):
                for digest in reversed(seq.block_hashes[table.first : seq.num_committed]):
                    self.host.keep(group.pool_number, digest + group.tag)
        for digest in seq.block_hashes[seq.num_committed :]:
            if self._in_progress.get(digest) is seq:
                del self._in_progress[digest]
        self._release(seq)

    def reset_prefix_cache(self) -> None:
        for pool in self._pools:
            pool.evict_all()
        if self.host is not None:
            self.host.reset()

    def _load(self, host: HostTier, seq: PagedSequence, most: int) -> bool | None:
        """Brings back the host's hit, if it is the longer one. Returns as `HostTier.load` does."""
        hashes, groups = seq.block_hashes, [*filter(None, [*self._groups, self.recurrent])]
        hit = _common_hit(self._host_groups, hashes, most)
        if hit <= _common_hit(groups, hashes, most):
            return True
        wanted = [
            (group.pool_number, digest + group.tag)
            for group in self._groups
            for digest in hashes[group.first_block(hit * self.config.page_size) : hit]
        ]
        wanted += [(self.recurrent.pool_number, hashes[hit - 1])] if self.recurrent else []
        return host.load(wanted, self.config.pages_for(len(seq.tokens)))

    def _set_valid_length(self, seq: PagedSequence) -> None:
        lengths = (each for each in self.config.recompute_lengths if each >= len(seq.tokens))
        if (valid_length := min(lengths, default=sys.maxsize)) != seq.valid_length:
            seq.valid_length, seq.block_hashes = valid_length, []

    def _resume_states(self, seq: PagedSequence, start: int) -> bool:
        if self.recurrent is None:
            return True
        hashes = self._hashes(seq) if self._shares(seq) else None
        lengths = start, seq.num_shared, len(seq.tokens)
        seq.states = self.recurrent.resume(hashes, *lengths, may_pause=seq.may_pause)
        return seq.states is not None

    def _slide(self, seq: PagedSequence, start: int) -> None:
        for group, table in zip(self._groups, seq.block_tables, strict=True):
            if (first := group.first_block(start)) > table.first:
                # The step that computes them may be in flight, so `commit` has yet to see them.
                group.pool.release(table.blocks[table.first : first], keep=self._shares(seq))
                table.first = first

    def _extend(self, seq: PagedSequence, length: int) -> bool:
        pairs = list(zip(self._groups, seq.block_tables, strict=True))
        blocks, needed, counts = self.config.blocks_for(length), [0] * len(self._pools), []
        for group, table in pairs:
            counts.append(max(0, min(blocks, table.first + group.max_blocks) - len(table.blocks)))
            needed[group.spec.pool] += counts[-1] * group.spec.pages_per_block
            if needed[group.spec.pool] > group.pool.num_available:
                return False
        for (group, table), count in zip(pairs, counts, strict=True):
            for _ in range(count):
                group.append(table, group.pool.allocate(group.spec.pages_per_block))
        seq.capacity = min([group.capacity(table) for group, table in pairs])
        return True

    def _release(self, seq: PagedSequence) -> None:
        for group, table in zip(self._groups, seq.block_tables, strict=False):
            # Last block first, so that a prefix is evicted from its end.
            group.pool.release(reversed(table.blocks[table.first :]))
        if self.recurrent and seq.states:
            self.recurrent.release(seq.states)
        seq.block_tables, seq.states, seq.capacity = (), None, 0

    def _shares(self, seq: PagedSequence) -> bool:
        return self.prefix_caching or seq.parent_id is not None

    def _hashes(self, seq: PagedSequence) -> list[bytes]:
        hashes, size = seq.block_hashes, self.config.page_size
        for start in range(len(hashes) * size, len(seq.tokens) - size + 1, size):
            previous = hashes[-1] if hashes else self._salt(seq)
            for place, digest in seq.image_digests.items():
                if start <= place < start + size:
                    previous += b"image %d:" % (place - start) + digest
            hashes.append(block_hash(previous, seq.tokens[start : start + size]))
        return hashes

    def _salt(self, seq: PagedSequence) -> bytes:
        """All that decides who may share a block, beside its tokens. No hash has its length."""
        parent = None if self.prefix_caching else seq.parent_id
        facts = seq.cache_salt, seq.adapter_digest, seq.valid_length, parent
        return b"salt:" + hashlib.sha256(repr(facts).encode()).digest()


def _attention_groups(config: KVCacheConfig, pools: list[PagePool]) -> list[FullAttentionGroup]:
    return [
        (SlidingWindowGroup if each.window else FullAttentionGroup)(config, index, pools)
        for index, each in enumerate(config.groups)
    ]


def _common_hit(
    groups: Sequence[FullAttentionGroup | RecurrentGroup], hashes: list[bytes], limit: int
) -> int:
    hit, num_agreed = limit, 0
    while num_agreed < len(groups):  # A shorter hit may need blocks that another group lacks.
        own = groups[0].longest_hit(hashes, hit)
        hit, num_agreed, groups = own, 1 + num_agreed * (own == hit), [*groups[1:], groups[0]]
    return hit
