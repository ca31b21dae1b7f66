"""Adds drafts to a step, as many as are likely to pay."""

import math
from dataclasses import dataclass, field

from jax_engine.kv_cache.manager import KVCacheManager
from jax_engine.scheduler.proposers import Proposer
from jax_engine.scheduler.sequence import Chunk

# Acceptance is estimated from this prior, which counts as one draft, and from the recent steps.
# As those fade the estimate returns to the prior, so a drafter that has failed is tried again.
_PRIOR, _FADE = 0.6, 0.98


@dataclass(frozen=True, kw_only=True)
class StepCost:
    """A roofline of a model's pass, in the time that reading a byte of weights takes."""

    dense_bytes: float = 0
    expert_bytes: float = 0
    chosen: float = 0  # The fraction of the experts that a token uses.
    token_cost: float = 0  # Of one token's arithmetic.

    def __call__(self, tokens: int) -> float:
        read = self.dense_bytes + self.expert_bytes * (1 - (1 - self.chosen) ** tokens)
        return math.hypot(read, tokens * self.token_cost)


@dataclass(frozen=True, kw_only=True)
class SpeculationConfig:
    """A drafter, its limits, and what its drafts cost."""

    proposer: Proposer
    most_drafts: int
    max_rows: int  # Of the sampler, which has one for each draft too.
    has_draft_model: bool = False
    adaptive: bool = False
    target_cost: StepCost = field(default_factory=StepCost)
    draft_cost: StepCost = field(default_factory=StepCost)


@dataclass(kw_only=True)
class DraftCounts:
    """The totals behind vLLM's speculation metrics."""

    drafts: int = 0  # Chunks that had any.
    draft_tokens: int = 0
    accepted: list[int]  # By the draft's position.


class Speculator:
    """One scheduler's drafts. They take only the tokens, rows and pages that are left over."""

    def __init__(self, config: SpeculationConfig, cache: KVCacheManager) -> None:
        self.config, self._cache = config, cache
        self.counts = DraftCounts(accepted=[0] * config.most_drafts)
        self._accepted = self._tried = 0.0

    def add_drafts(self, running: list[Chunk], admitted: list[Chunk]) -> tuple[Chunk, ...]:
        """Changes `running`. Returns the chunks that a draft model must compute first."""
        config, limit = self.config, self._cache.config.max_num_batched_tokens
        tokens = sum(chunk.end - chunk.start for chunk in (*running, *admitted))
        rows = sum(chunk.samples for chunk in (*running, *admitted))
        seqs = sum(chunk.samples for chunk in running)
        budget = min(limit - tokens, config.max_rows - rows)
        if not (seqs and budget):
            return ()
        count = self._count(seqs, tokens, min(config.most_drafts, max(1, budget // seqs)))
        catch_ups: list[Chunk] = []
        for index, chunk in enumerate(running if count else ()):
            seq = chunk.seq
            room = min(count, budget, min(seq.max_length - 1, seq.valid_length) - chunk.end)
            may_draft = chunk.samples and seq.may_draft and room > 0 and not chunk.scored
            drafts = config.proposer.propose(chunk, room) if may_draft else ()
            if not (drafts and self._cache.allocate(seq, chunk.start, chunk.end + len(drafts))):
                continue
            if config.has_draft_model:
                if not limit:
                    break
                catch_ups.append(own := self._catch_up(chunk, limit))
                limit -= own.end - own.start
                if own.end < chunk.end:
                    break
            running[index], budget = chunk._replace(drafts=drafts), budget - len(drafts)
        return tuple(catch_ups)

    def record(self, chunk: Chunk, accepted: int) -> None:
        count = len(chunk.drafts)
        self._accepted += accepted
        self._tried += min(accepted + 1, count)  # Those after a wrong one say nothing.
        self.counts.drafts += 1
        self.counts.draft_tokens += count
        for position in range(accepted):
            self.counts.accepted[position] += 1
        chunk.seq.num_drafter_computed += min(accepted, count - 1)  # The last was never its input.

    def _count(self, seqs: int, tokens: int, most: int) -> int:
        """The number of drafts for each sequence that gives the most tokens for the step's time."""
        config = self.config
        if not config.adaptive:
            return most
        self._accepted, self._tried = _FADE * self._accepted, _FADE * self._tried
        acceptance = (self._accepted + _PRIOR) / (self._tried + 1)

        def speed(count: int) -> float:
            gained = seqs * sum(acceptance ** (depth + 1) for depth in range(count))
            cost = config.target_cost(tokens + seqs * count) + count * config.draft_cost(seqs)
            return (tokens + gained) / cost

        return max(range(most + 1), key=speed)

    def _catch_up(self, chunk: Chunk, limit: int) -> Chunk:
        """A draft model runs only in steps that draft, so that it costs nothing in the others."""
        seq, size = chunk.seq, self._cache.config.page_size
        blocks = seq.block_tables[-1].blocks
        start = min(seq.num_drafter_computed, chunk.end - 1)
        while (start // size + 1) * size < chunk.end and blocks[start // size].is_drafted:
            start = (start // size + 1) * size
        seq.num_drafter_computed = end = min(chunk.end, start + limit)
        for block in blocks[max(0, start // size - 1) : end // size]:
            block.is_drafted = True
        return Chunk(seq, chunk.slot, start, end, False, range(0))
