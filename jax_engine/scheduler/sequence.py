"""The scheduler's record of a sequence, and what it decides for a step."""

import functools
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from jax_engine.kv_cache.manager import PagedSequence
from jax_engine.kv_cache.offloading import Swap
from jax_engine.sampling_params import SamplingParams
from jax_engine.scheduler.encoder_cache import StepImages
from jax_engine.scheduler.images import ImageSpan

# Stands for a token that the host has not read yet. The device has it in the sequence's slot.
UNREAD_TOKEN = -1


def unread_drafts(count: int) -> tuple[int, ...]:
    """Likewise for a sequence's drafts."""
    return tuple(UNREAD_TOKEN - 1 - depth for depth in range(count))


@dataclass(frozen=True, eq=False)
class PackedAdapter:
    """A LoRA adapter on the host, laid out as a slot holds it."""

    digest: str
    parts: list[np.ndarray]  # For each of the slots' parameters, [shards, layers, bytes].


class PromptArrays(NamedTuple):
    """Where steps put the results of a prompt's positions, from `start` on."""

    start: int
    logits: np.ndarray | None  # [positions, vocab]
    hidden: dict[int, np.ndarray]  # [positions, hidden], by its place among those that steps keep


@dataclass(eq=False, slots=True, kw_only=True)
class Sequence(PagedSequence):
    """One sample of one prompt."""

    num_prompt_tokens: int
    max_length: int
    params: SamplingParams
    noise_key: tuple[int, int]
    # The positions that have still to report their own result: the log-probability of the next
    # prompt token, or a pooling model's output.
    unscored: range = range(0)
    arrays: PromptArrays | None = None  # For those positions.
    priority: int = 0  # The lowest goes first.
    place_in_call: int = 0
    num_uncached: int = 0  # An estimate of its prompt's work, for routers.
    pools_all_tokens: bool = False  # Then none can come from the prefix cache.
    second_text: int | None = None  # Where the second text of a pair begins.
    adapter: PackedAdapter | None = None
    images: tuple[ImageSpan, ...] = ()
    # Its request need only hear of these tokens at once, and reads the others from `tokens` later.
    # None if it must hear of every token, as for streaming, logprobs, stop strings and grammars.
    ending_ids: frozenset[int] | None = None

    # Only the scheduler writes these.
    num_computed: int = 0  # Counts the steps in flight too.
    num_drafter_computed: int = 0  # By a draft model.
    may_draft: bool = True
    decodes_until: int = 0  # Before this position, it goes into `Decodes` with no other check.
    rank: tuple[int, int, int] = (0, 0, 0)  # In the queue: its priority, round and arrival.
    is_paused: bool = False  # While its mask is late.
    needs_loading: bool = False  # Its slot's tables have counted a token that was thrown away.
    num_cached_tokens: int | None = None  # At its first admission.
    admitted_at: float | None = None  # Likewise, by the monotonic clock.
    replica: int | None = None  # With several, once it is routed.
    slot: int | None = None  # Its row of the device's state, while it runs.
    lora_slot: int | None = None  # Its adapter's, likewise.
    unread_prefills: int = 0  # Its chunks in flight that draw no token.

    @property
    def length(self) -> int:
        """With the token that a step in flight draws."""
        return max(len(self.tokens), self.num_computed + 1)

    @property
    def is_in_flight(self) -> bool:
        return self.unread_prefills > 0 or self.num_computed >= len(self.tokens)

    @property
    def num_reusable(self) -> int:
        """The tokens that may come from the cache. The last and scored ones are computed."""
        if self.pools_all_tokens:
            return 0
        return self.unscored.start if self.unscored else len(self.tokens) - 1

    def rewind(self, position: int) -> None:
        """Goes on from `position`, or from the last one before it that has a recurrent state."""
        self.decodes_until = 0
        self.num_computed = position if self.states is None else self.states.rewind(position)


class Chunk(NamedTuple):
    """Positions `start` to `end` of a sequence. Decoding is a chunk of length 1."""

    seq: Sequence
    slot: int
    start: int
    end: int
    samples: bool  # It reaches the sequence's end, where a token is drawn or a vector is pooled.
    scored: range
    drafts: tuple[int, ...] = ()  # Guesses for the positions from `end` on, which are computed too.

    @property
    def positions(self) -> range:
        return range(self.start, self.end + len(self.drafts))

    @property
    def num_rows(self) -> int:
        """Of the sampler: one for its last position, and one for each draft."""
        return self.samples + len(self.drafts)

    @property
    def seq_len(self) -> int:
        """Of the whole sequence, without drafts."""
        return max(self.end, len(self.seq.tokens))


class Decodes(NamedTuple):
    """Chunks of one token that change no block and need no mask or logprobs, as lists."""

    seqs: list[Sequence]
    slots: list[int]
    starts: list[int]

    def chunk(self, index: int) -> Chunk:
        start = self.starts[index]
        return Chunk(self.seqs[index], self.slots[index], start, start + 1, True, range(0))


@dataclass(frozen=True)
class SchedulerOutput:
    """The work of one step: its `decodes`, and then its other chunks."""

    others: tuple[Chunk, ...]
    admitted: tuple[Sequence, ...]  # Those whose slot's tables are loaded in this step.
    decodes: Decodes = field(default_factory=lambda: Decodes([], [], []))
    swaps: tuple[Swap, ...] = ()
    drafter_chunks: tuple[Chunk, ...] = ()  # What a draft model computes before it drafts.
    adapter_loads: tuple[tuple[int, PackedAdapter], ...] = ()  # Each with its slot.
    images: StepImages | None = None
    parts: tuple["SchedulerOutput", ...] = ()  # With several replicas, these have the work.

    @classmethod
    def joined(cls, parts: list["SchedulerOutput"]) -> "SchedulerOutput":
        return cls((), tuple(seq for part in parts for seq in part.admitted), parts=tuple(parts))

    @property
    def by_replica(self) -> tuple["SchedulerOutput", ...]:
        return self.parts or (self,)

    @property
    def chunks(self) -> list[Chunk]:
        """All of them, in the batch's order."""
        chunks: list[Chunk] = []
        for part in self.by_replica:
            chunks += (*map(part.decodes.chunk, range(len(part.decodes.seqs))), *part.others)
        return chunks

    @property
    def chunk_counts(self) -> list[int]:
        return [len(part.decodes.seqs) + len(part.others) for part in self.by_replica]

    @functools.cached_property
    def row_counts(self) -> list[int]:
        return [len(x.decodes.seqs) + sum(c.num_rows for c in x.others) for x in self.by_replica]

    @functools.cached_property
    def other_rows(self) -> dict[int, Chunk]:
        """The other chunks that sample, by their first row, counted through all the replicas."""
        rows, row = {}, 0
        for part in self.by_replica:
            row += len(part.decodes.seqs)
            for chunk in part.others:
                if chunk.samples:
                    rows[row] = chunk
                    row += chunk.num_rows
        return rows

    @property
    def has_drafts(self) -> bool:
        return any(chunk.drafts for part in self.by_replica for chunk in part.others)
