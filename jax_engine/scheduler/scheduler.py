"""Continuous batching."""

import math
import time
from dataclasses import dataclass
from typing import cast

from jax_engine.kv_cache.manager import KVCacheManager
from jax_engine.scheduler.encoder_cache import EncoderCache
from jax_engine.scheduler.lora_slots import LoraSlots
from jax_engine.scheduler.sequence import Chunk, Decodes, SchedulerOutput, Sequence
from jax_engine.scheduler.speculation import SpeculationConfig, Speculator
from jax_engine.scheduler.waiting import WaitingQueue


@dataclass(frozen=True, kw_only=True)
class SchedulerConfig:
    """The limits of one step."""

    max_num_seqs: int
    max_num_batched_tokens: int  # At least max_num_seqs.
    chunked_prefill: bool = True  # An encoder must see all of a prompt in one step.
    speculation: SpeculationConfig | None = None
    encoder_cache_rows: int = 0  # With a vision tower.
    has_two_way_images: bool = False

    @property
    def most_drafts(self) -> int:
        return self.speculation.most_drafts if self.speculation else 0

    @property
    def max_rows(self) -> int:
        return self.speculation.max_rows if self.speculation else self.max_num_seqs


class Scheduler:
    """Chooses the tokens of each step, as if the steps in flight had succeeded.

    A page or a slot can be handed on as soon as it is freed, even while a step in flight still
    uses it, because the device runs steps in order.
    """

    def __init__(
        self, config: SchedulerConfig, cache: KVCacheManager, loras: LoraSlots | None = None
    ) -> None:
        self.config, self.cache, self._loras = config, cache, loras
        self.num_preemptions = 0
        self.speculator = Speculator(config.speculation, cache) if config.speculation else None
        self.encoder_cache = EncoderCache(
            config.encoder_cache_rows, is_two_way=config.has_two_way_images
        )
        self._page_size = cache.config.page_size
        self.waiting = WaitingQueue()
        self._running: dict[Sequence, None] = {}  # By priority, and then oldest first.
        self._free_slots = list(reversed(range(config.max_num_seqs)))

    @property
    def num_running(self) -> int:
        return len(self._running)

    @property
    def queues(self) -> list[WaitingQueue]:
        return [self.waiting]

    @property
    def caches(self) -> list[KVCacheManager]:
        return [self.cache]

    @property
    def replicas(self) -> list["Scheduler"]:
        return [self]

    def add(self, seq: Sequence) -> None:
        self.waiting.add(seq)

    def schedule(self) -> SchedulerOutput:
        if (host := self.cache.host) is not None:
            host.store()
        chunks: list[Chunk] = []
        decoding: list[Sequence] = []
        starts: list[int] = []
        budget, preemptions = self.config.max_num_batched_tokens, self.num_preemptions
        may_admit = True
        for seq in list(self._running):
            if (start := seq.num_computed) < seq.decodes_until and budget:
                seq.num_computed = start + 1
                decoding.append(seq)
                starts.append(start)
                budget -= 1
                continue
            length = seq.length
            if seq.slot is None or not seq.num_computed < length < seq.max_length:
                continue
            if length > seq.valid_length:
                self._preempt(seq)
            elif budget and not seq.is_paused and (length <= seq.capacity or self._grow(seq)):
                if (end := self._chunk_end(seq, seq.num_computed, budget)) == seq.num_computed:
                    may_admit = False  # Or its image might never find room.
                    continue
                chunks.append(chunk := self._cut_chunk(seq, end))
                budget -= end - chunk.start
        admitted = self._admit(budget) if may_admit and preemptions == self.num_preemptions else []
        swaps = () if host is None else host.take_swaps()
        drafter_chunks = self.speculator.add_drafts(chunks, admitted) if self.speculator else ()
        loaded = [chunk.seq for chunk in chunks if chunk.seq.needs_loading]
        loaded += (chunk.seq for chunk in admitted)
        for seq in loaded:
            seq.needs_loading = False
        chunks += admitted
        if self._loras is not None:
            chunks.sort(key=lambda x: math.inf if x.seq.lora_slot is None else x.seq.lora_slot)
        if (recurrent := self.cache.recurrent) is not None:
            for chunk in chunks:
                assert chunk.seq.states is not None
                recurrent.advance(chunk.seq.states, chunk.end)
            for seq in decoding:
                assert seq.states is not None
                recurrent.advance(seq.states, seq.num_computed)
        slots = cast(list[int], [seq.slot for seq in decoding])
        return SchedulerOutput(
            tuple(chunks),
            tuple(loaded),
            Decodes(decoding, slots, starts),
            swaps,
            drafter_chunks,
            self._loras.take_loads() if self._loras else (),
            self.encoder_cache.take_step(),
        )

    def pause(self, chunk: Chunk) -> Chunk:
        """Takes back the last position of a chunk in flight, whose token will be thrown away.

        Returns what is left, for `complete`. No step has the sequence until `resume`.
        """
        seq = chunk.seq
        seq.is_paused = seq.needs_loading = True
        seq.rewind(chunk.end - 1)
        seq.unread_prefills += 1
        return chunk._replace(end=chunk.end - 1, samples=False, drafts=())

    def resume(self, seq: Sequence) -> None:
        seq.is_paused = False

    def complete(self, chunk: Chunk, tokens: list[int]) -> None:
        """Records a chunk that came back finite. One with drafts must be the latest scheduled."""
        seq, end = chunk.seq, chunk.end
        seq.unread_prefills -= not chunk.samples
        seq.tokens.extend(tokens)
        if chunk.drafts and self.speculator is not None:
            self.speculator.record(chunk, accepted := len(tokens) - 1)
            seq.rewind(end := end + accepted)
        if end // self._page_size > seq.num_committed:  # Most steps fill no block.
            # What will be computed again cannot be shared yet.
            self.cache.commit(seq, min(end, seq.num_computed))

    def retry_without_drafts(self, chunk: Chunk) -> None:
        """For a chunk that gave NaN, which a wrong draft's keys spread to the positions before."""
        seq = chunk.seq
        seq.unread_prefills, seq.num_computed, seq.may_draft = 0, 0, False
        self._preempt(seq)

    def finish(self, seq: Sequence, *, tainted: bool = False) -> None:
        """Ends a sequence in any state. A tainted one leaves nothing in the prefix cache."""
        self.waiting.discard(seq)
        self.cache.free(seq, tainted=tainted)
        if self._loras is not None:
            self._loras.release(seq)
        if seq.slot is not None:
            del self._running[seq]
            self._free_slots.append(seq.slot)
            seq.slot, seq.decodes_until = None, 0

    def _chunk_end(self, seq: Sequence, start: int, budget: int) -> int:
        end = min(seq.length, start + budget)
        return self.encoder_cache.chunk_end(seq.images, start, end) if seq.images else end

    def _cut_chunk(self, seq: Sequence, end: int) -> Chunk:
        assert seq.slot is not None
        start, samples = seq.num_computed, end == seq.length
        if scored := seq.unscored:
            scored = scored[: max(0, end - scored.start)]
            seq.unscored = seq.unscored[len(scored) :]
        seq.num_computed = end
        seq.unread_prefills += not samples
        is_plain = not (self.speculator or self._loras or seq.may_pause)
        if samples and is_plain and seq.params.logprobs is None:
            # The steps that fill a block, and that draw the last token, have more to do.
            last = min((end // self._page_size + 1) * self._page_size, seq.max_length - 1) - 1
            seq.decodes_until = min(last, seq.capacity, seq.valid_length)
        return Chunk(seq, seq.slot, start, end, samples, scored)

    def _grow(self, seq: Sequence) -> bool:
        """Finds room for the next chunk. The last in rank are preempted, up to `seq` itself."""
        while not self.cache.allocate(seq, seq.num_computed, seq.length):
            self._preempt(last := next(reversed(self._running)))
            self.num_preemptions += 1
            if last is seq:
                return False
        return True

    def _preempt(self, seq: Sequence) -> None:
        self.finish(seq)
        self.waiting.put_back(seq)

    def _admit(self, budget: int) -> list[Chunk]:
        chunks: list[Chunk] = []
        held_slots = 0
        for seq in self.waiting:
            # A preempted sequence is recomputed from its tokens, so it waits until they are read.
            if not budget or len(self._free_slots) <= held_slots or seq.is_in_flight:
                break
            if not self.config.chunked_prefill and seq.length > budget:
                break
            if self._loras is not None and not self._loras.admits(seq):
                continue
            if (num_cached := self.cache.match(seq, seq.num_reusable)) is None:
                held_slots += 1
                continue
            # All of its pages at once: a prompt that could not finish would only be preempted.
            if not self.cache.allocate(seq, num_cached, seq.length):
                break
            if (end := self._chunk_end(seq, num_cached, budget)) == num_cached:
                self.cache.free(seq)
                break
            self._start(seq, num_cached)
            chunks.append(self._cut_chunk(seq, end))
            budget -= end - num_cached
        for chunk in chunks:
            self.waiting.admit(chunk.seq)
        return chunks

    def _start(self, seq: Sequence, num_cached: int) -> None:
        last = next(reversed(self._running), seq)
        self._running[seq] = None
        if seq.priority < last.priority:
            self._running = dict.fromkeys(sorted(self._running, key=lambda each: each.priority))
        seq.slot, seq.num_computed, seq.num_drafter_computed = self._free_slots.pop(), num_cached, 0
        if self._loras is not None:
            self._loras.hold(seq)
        if seq.num_cached_tokens is None:
            seq.num_cached_tokens, seq.admitted_at = num_cached, time.monotonic()
