"""Continuous batching.

The scheduler runs ahead of the device: it plans a step as if those in flight had succeeded, and
hears their results later. A page or a slot can be handed on as soon as it is released, even while
a step in flight still writes to it, because the device runs steps in order.
"""

import hashlib
from dataclasses import dataclass

from jax_engine.scheduling.page_pool import PagePool, page_hash
from jax_engine.scheduling.prompt_lookup import PromptLookup
from jax_engine.scheduling.request import Chunk, Plan, Request
from jax_engine.scheduling.waiting import WaitingQueue


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_seqs: int
    max_tokens: int  # In one step; at least max_seqs.
    max_model_len: int
    page_size: int
    num_pages: int  # Enough for max_model_len.
    # LongRoPE rotates all the keys of a longer sequence differently, so it is computed afresh.
    rope_switch: int | None = None
    whole_prompts: bool = False  # An encoder sees all of a prompt in one step.

    def is_long(self, tokens: int) -> bool:
        return self.rope_switch is not None and tokens > self.rope_switch

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)


class Scheduler:
    def __init__(
        self, limits: Limits, *, prefix_caching: bool, lookup: PromptLookup | None = None
    ) -> None:
        self.limits = limits
        self.prefix_caching = prefix_caching
        self.lookup = lookup
        self.pool = PagePool(limits.num_pages)
        self.num_preemptions = 0
        self._waiting = WaitingQueue()
        self._running: dict[Request, None] = {}  # By priority, and then oldest first.
        self._free_slots = list(reversed(range(limits.max_seqs)))
        # Pages that a running request is about to publish, and others had better wait for.
        self._promised: dict[bytes, Request] = {}

    @property
    def num_running(self) -> int:
        return len(self._running)

    @property
    def num_waiting(self) -> int:
        return len(self._waiting)

    def add(self, request: Request) -> None:
        self._waiting.add(request)

    def schedule(self) -> Plan:
        chunks: list[Chunk] = []
        budget, page_size = self.limits.max_tokens, self.limits.page_size
        may_switch = self.limits.rope_switch is not None
        preemptions = self.num_preemptions
        for request in list(self._running):
            length = request.length
            if not request.num_computed < length < request.max_length:
                continue
            if may_switch and request.is_long != self.limits.is_long(length):
                self._send_back(request)
            elif not budget or request.slot is None or request.is_paused:
                continue
            elif length <= len(request.pages) * page_size or self._grow(request):
                chunks.append(chunk := self._cut_chunk(request, budget))
                budget -= chunk.end - chunk.start
        admitted = self._admit(budget) if preemptions == self.num_preemptions else []
        if self.lookup is not None:  # Drafts take only what no real token wants.
            budget -= sum(chunk.end - chunk.start for chunk in admitted)
            for index, chunk in enumerate(chunks):
                if drafts := self._draft(self.lookup, chunk, budget):
                    chunks[index], budget = chunk._replace(drafts=drafts), budget - len(drafts)
        loaded = [chunk.request for chunk in chunks if chunk.request.needs_loading]
        loaded += (chunk.request for chunk in admitted)
        for request in loaded:
            request.needs_loading = False
        return Plan((*chunks, *admitted), tuple(loaded))

    def follow_drafts(self, plan: Plan) -> Plan:
        """After `plan` is complete: the next position of each chunk whose first draft was drawn."""
        chunks = [
            self._cut_chunk(request, 1)._replace(drafts=drafts[1:])
            for request, *_, drafts in plan.chunks
            if drafts
            and request in self._running
            and not request.is_paused
            and request.tokens[-1] == drafts[0]
        ]
        return Plan(tuple(chunks), ())

    def pause(self, chunk: Chunk) -> Chunk:
        """Takes back the last position of a chunk in flight, whose token will be thrown away.

        Returns what is left, for `complete`. No step has the request until `resume`.
        """
        request = chunk.request
        request.is_paused = request.needs_loading = True
        request.num_computed = chunk.end - 1
        request.unread_tokens -= 1
        return chunk._replace(end=chunk.end - 1, samples=False)

    def resume(self, request: Request) -> None:
        request.is_paused = False

    def complete(self, chunk: Chunk, token: int | None) -> None:
        """Records a sound result: the chunk's pages can now be shared."""
        request = chunk.request
        request.unread_steps -= 1
        if token is not None:
            request.unread_tokens -= 1
            request.tokens.append(token)
        full_pages = chunk.end // self.limits.page_size
        if (
            request.num_published < full_pages
            and request.slot is not None
            and self._shares(request)
        ):
            hashes = self._hash_pages(request)
            for index in range(request.num_published, full_pages):
                self.pool.publish(request.pages[index], hashes[index])
                self._promised.pop(hashes[index], None)
            request.num_published = full_pages

    def finish(self, request: Request, *, tainted: bool = False) -> None:
        """Ends a request in any state. A tainted one leaves nothing in the prefix cache."""
        self._waiting.discard(request)
        if tainted:
            # A preempted request holds no pages, but those that it published may still be there.
            self.pool.forget(self.pool.find_prefix(request.page_hashes))
            self.pool.forget(request.pages)
        self._release(request)

    def _cut_chunk(self, request: Request, budget: int) -> Chunk:
        assert request.slot is not None
        start, length = request.num_computed, request.length
        samples = length - start <= budget
        end = length if samples else start + budget
        if scored := request.unscored:
            scored = scored[: max(0, end - scored.start)]
            request.unscored = request.unscored[len(scored) :]
        request.num_computed = end
        request.unread_steps += 1
        request.unread_tokens += samples
        return Chunk(request, request.slot, start, end, samples, scored)

    def _draft(self, lookup: PromptLookup, chunk: Chunk, budget: int) -> tuple[int, ...]:
        request, limits = chunk.request, self.limits
        longest = request.max_length - 1
        if limits.rope_switch is not None and not request.is_long:
            longest = min(longest, limits.rope_switch)
        room = min(lookup.most_drafts, budget, longest - chunk.end)
        if room < 1 or not chunk.samples:
            return ()
        if (start := lookup.continuation(request.tokens)) is None:
            return ()
        start += chunk.end - len(request.tokens)  # A token in flight is taken to have matched.
        drafts = tuple(request.tokens[start : start + room])
        missing = limits.pages_for(chunk.end + len(drafts)) - len(request.pages)
        if (pages := self.pool.take(max(0, missing))) is None:
            return ()
        request.pages.extend(pages)
        return drafts

    def _grow(self, request: Request) -> bool:
        """Finds room for the request's next token. The last that run give way, itself at last."""
        missing = self.limits.pages_for(request.length) - len(request.pages)
        while (pages := self.pool.take(missing)) is None:
            newest = next(reversed(self._running))
            self._send_back(newest)
            self.num_preemptions += 1
            if newest is request:
                return False
        request.pages.extend(pages)
        return True

    def _send_back(self, request: Request) -> None:
        self._release(request)
        self._waiting.put_back(request)

    def _admit(self, budget: int) -> list[Chunk]:
        chunks: list[Chunk] = []
        held_slots = 0
        for request in self._waiting:
            # A preempted request is recomputed from its tokens, so it waits until they are read.
            if not budget or len(self._free_slots) <= held_slots or request.unread_steps:
                break
            if self.limits.whole_prompts and request.length > budget:
                break
            if request.is_long != self.limits.is_long(request.length):
                request.is_long, request.page_hashes = True, []
            reusable = self._reusable_hashes(request)
            cached = self.pool.find_prefix(reusable)
            if len(cached) < len(reusable) and reusable[len(cached)] in self._promised:
                held_slots += 1
                continue
            # All of its pages at once: a prompt that could not finish would only be preempted.
            pages = self.pool.take(self.limits.pages_for(request.length) - len(cached), cached)
            if pages is None:
                break
            self._start(request, pages, len(cached))
            chunks.append(self._cut_chunk(request, budget))
            budget -= chunks[-1].end - chunks[-1].start
        for chunk in chunks:
            self._waiting.admit(chunk.request)
        return chunks

    def _start(self, request: Request, pages: list[int], num_cached: int) -> None:
        last = next(reversed(self._running), request)
        self._running[request] = None
        if request.priority < last.priority:
            self._running = dict.fromkeys(sorted(self._running, key=lambda each: each.priority))
        request.slot = self._free_slots.pop()
        request.pages.extend(pages)
        request.num_published = num_cached
        request.num_computed = num_cached * self.limits.page_size
        if request.num_cached_tokens is None:
            request.num_cached_tokens = request.num_computed
        for digest in request.page_hashes[num_cached:]:
            self._promised.setdefault(digest, request)

    def _release(self, request: Request) -> None:
        if request.slot is None:
            return
        for digest in request.page_hashes[request.num_published :]:
            if self._promised.get(digest) is request:
                del self._promised[digest]
        del self._running[request]
        self._free_slots.append(request.slot)
        self.pool.release(request.pages)
        del request.pages[:]
        request.slot = None

    def _shares(self, request: Request) -> bool:
        return (self.prefix_caching and not self.limits.whole_prompts) or bool(request.family)

    def _reusable_hashes(self, request: Request) -> list[bytes]:
        if request.pools_all_tokens or not self._shares(request):
            return []
        # Logits come only from tokens that are computed: the last one, and those to be scored.
        first_needed = request.unscored.start if request.unscored else len(request.tokens) - 1
        return self._hash_pages(request)[: first_needed // self.limits.page_size]

    def _hash_pages(self, request: Request) -> list[bytes]:
        hashes, size = request.page_hashes, self.limits.page_size
        root = (b"" if self.prefix_caching else request.family) + b"long" * request.is_long
        if request.cache_salt is not None and not hashes:
            # Its length is odd, so no page's tokens can pass for it.
            root += b"salt:" + hashlib.sha256(request.cache_salt.encode()).digest()
        for start in range(len(hashes) * size, len(request.tokens) - size + 1, size):
            previous = hashes[-1] if hashes else root
            hashes.append(page_hash(previous, request.tokens[start : start + size]))
        return hashes
