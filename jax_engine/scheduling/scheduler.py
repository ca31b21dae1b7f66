"""Continuous batching, first come first served.

The scheduler runs ahead of the device: it plans a step as if those in flight had succeeded, and
hears their results later. A page or a slot can be handed on as soon as it is released, even while
a step in flight still writes to it, because the device runs steps in order.
"""

from collections import OrderedDict
from dataclasses import dataclass

from jax_engine.scheduling.page_pool import PagePool, page_hash
from jax_engine.scheduling.request import Chunk, Plan, Request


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
    def __init__(self, limits: Limits, *, prefix_caching: bool) -> None:
        self.limits = limits
        self.prefix_caching = prefix_caching
        self.pool = PagePool(limits.num_pages)
        self.num_preemptions = 0
        self._waiting: OrderedDict[Request, None] = OrderedDict()
        self._running: dict[Request, None] = {}  # Oldest first.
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
        self._waiting[request] = None

    def schedule(self) -> Plan:
        chunks: list[Chunk] = []
        budget = self.limits.max_tokens
        preemptions = self.num_preemptions
        for request in list(self._running):
            has_work = request.num_computed < request.length < request.max_length
            if has_work and request.is_long != self.limits.is_long(request.length):
                self._send_back(request)
            elif budget and has_work and request in self._running and self._grow(request):
                chunks.append(self._cut_chunk(request, budget))
                budget -= chunks[-1].end - chunks[-1].start
        admitted = self._admit(budget) if preemptions == self.num_preemptions else []
        return Plan((*chunks, *admitted), tuple(chunk.request for chunk in admitted))

    def complete(self, chunk: Chunk, token: int | None) -> None:
        """Records a sound result: the chunk's pages can now be shared."""
        request = chunk.request
        request.unread_steps -= 1
        if token is not None:
            request.unread_tokens -= 1
            request.tokens.append(token)
        full_pages = chunk.end // self.limits.page_size
        if (
            self._shares(request)
            and request.slot is not None
            and request.num_published < full_pages
        ):
            hashes = self._hash_pages(request)
            for index in range(request.num_published, full_pages):
                self.pool.publish(request.pages[index], hashes[index])
                self._promised.pop(hashes[index], None)
            request.num_published = full_pages

    def finish(self, request: Request, *, tainted: bool = False) -> None:
        """Ends a request in any state. A tainted one leaves nothing in the prefix cache."""
        self._waiting.pop(request, None)
        if tainted:
            # A preempted request holds no pages, but those that it published may still be there.
            self.pool.forget(self.pool.find_prefix(request.page_hashes))
            self.pool.forget(request.pages)
        self._release(request)

    def _cut_chunk(self, request: Request, budget: int) -> Chunk:
        assert request.slot is not None
        start, end = request.num_computed, min(request.length, request.num_computed + budget)
        samples = end == request.length
        scored = request.unscored[: max(0, end - request.unscored.start)]
        request.unscored = request.unscored[len(scored) :]
        request.num_computed = end
        request.unread_steps += 1
        request.unread_tokens += samples
        return Chunk(request, request.slot, start, end, samples, scored)

    def _grow(self, request: Request) -> bool:
        """Finds room for the request's next token. The newest requests give way, itself at last."""
        missing = self.limits.pages_for(request.length) - len(request.pages)
        if missing == 0:
            return True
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
        self._waiting[request] = None
        self._waiting.move_to_end(request, last=False)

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
            del self._waiting[chunk.request]
        return chunks

    def _start(self, request: Request, pages: list[int], num_cached: int) -> None:
        self._running[request] = None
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
        for start in range(len(hashes) * size, len(request.tokens) - size + 1, size):
            previous = hashes[-1] if hashes else root
            hashes.append(page_hash(previous, request.tokens[start : start + size]))
        return hashes
