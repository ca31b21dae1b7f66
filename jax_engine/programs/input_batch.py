"""Packs the scheduler's output into a step's buffer, on the host."""

from array import array
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from jax_engine.programs.batch import Batch, BatchFormat
from jax_engine.sampling.metadata import NUM_SETTINGS, settings_of
from jax_engine.scheduler.sequence import UNREAD_TOKEN, Chunk, SchedulerOutput


class PackedStep(NamedTuple):
    """The replicas' buffers, joined."""

    words: np.ndarray  # [replicas * num_words]
    batches: list[Batch[np.ndarray]]  # Views of each replica's part.

    @property
    def num_tokens(self) -> int:
        """The replicas run one program, so the fullest chooses its bucket."""
        return max(int(each.query_starts[each.num_seqs]) for each in self.batches)


class InputBatch:
    """Keeps each slot's pages and sampling settings, which plain decodes do not change."""

    def __init__(self, format: BatchFormat, replicas: int = 1) -> None:
        self._format, slots, cache = format, (replicas, format.max_num_seqs), format.cache
        widths = [cache.max_blocks(group) * group.pages_per_block for group in cache.groups]
        self._pages = [np.zeros((*slots, width), np.int32) for width in widths]
        self._num_pages = [np.zeros(slots, np.int32) for _ in widths]
        self._settings = np.zeros((*slots, NUM_SETTINGS), np.int32)

    def pack(self, parts: tuple[SchedulerOutput, ...], *, with_fields: bool = True) -> PackedStep:
        """`parts` has one output for each replica."""
        words = np.zeros((len(parts), self._format.num_words), np.int32)
        batches = [self._format.unpack(own) for own in words]
        for replica, (batch, output) in enumerate(zip(batches, parts, strict=True)):
            if any(output.chunk_counts):
                self._update(replica, output)
                self._fill(replica, batch, output)
                if with_fields and batch.fields:
                    _fill_fields(batch, output.chunks)
        return PackedStep(words.ravel(), batches)

    def _update(self, replica: int, output: SchedulerOutput) -> None:
        for seq in output.admitted:
            self._settings[replica, seq.slot] = settings_of(seq)
        for group, (pages, counts) in enumerate(zip(self._pages, self._num_pages, strict=True)):
            for chunk in output.others:
                own = chunk.seq.block_tables[group].pages
                pages[replica, chunk.slot].data[: len(own)] = own
                counts[replica, chunk.slot] = len(own)

    def _fill(self, replica: int, batch: Batch[np.ndarray], output: SchedulerOutput) -> None:
        decodes, others, [count] = output.decodes, output.others, output.chunk_counts
        first = len(decodes.seqs)
        slots, starts, ends, samples, num_drafts = columns = np.zeros((5, count), np.int32)
        slots[:first], starts[:first] = array("i", decodes.slots), array("i", decodes.starts)
        ends[:first], samples[:first] = starts[:first] + 1, True
        if others:
            columns.T[first:] = [(*chunk[1:5], len(chunk.drafts)) for chunk in others]
        kv_lens = ends + num_drafts
        lengths = kv_lens - starts
        stops = lengths.cumsum()
        total = stops[-1]
        batch.num_seqs[...] = count
        batch.query_starts[1 : count + 1] = stops
        batch.kv_lens[:count] = kv_lens
        batch.slots[:count] = slots
        batch.token_seqs[:total] = np.arange(count).repeat(lengths)
        batch.positions[:total] = np.arange(total) + (kv_lens - stops).repeat(lengths)
        batch.tokens[:total] = UNREAD_TOKEN
        _fill_tokens(batch, enumerate(others, first))
        for group, table in enumerate(batch.block_tables):
            width = self._num_pages[group][replica, slots].max()
            pages = self._pages[group][replica, slots, :width]
            table.reshape(len(table), -1)[:count, :width] = pages

        [batch.num_rows[...]] = [num_rows] = output.row_counts
        counts = samples + num_drafts
        places = np.array([stops - 1 - num_drafts, ends, np.zeros_like(ends), slots])
        places = places.repeat(counts, axis=1)
        if num_drafts.any():
            places[:3] += np.arange(num_rows) - (counts.cumsum() - counts).repeat(counts)
        batch.rows[:-NUM_SETTINGS, :num_rows] = places
        batch.rows[-NUM_SETTINGS:, :num_rows] = self._settings[replica].take(places[-1], axis=0).T


def _fill_fields(batch: Batch[np.ndarray], chunks: list[Chunk]) -> None:
    for field, values in batch.fields.items():
        edges = batch.query_starts.tolist() if field.per == "token" else range(len(chunks) + 1)
        for chunk, start, stop in zip(chunks, edges, edges[1:], strict=False):
            values[start:stop] = field.fill(chunk)


def _fill_tokens(batch: Batch[np.ndarray], chunks: Iterable[tuple[int, Chunk]]) -> None:
    """Takes each with its place in the batch."""
    scored: list[int] = []
    targets: list[int] = []
    for place, (seq, _, start, end, _, own, drafts) in chunks:
        first = int(batch.query_starts[place])
        if own:
            scored += (first + position - start for position in own)
            # Some requests also score the last position, which has no next token.
            following = seq.tokens[own.start + 1 : own.stop + 1]
            targets += [*following, *[0] * (len(own) - len(following))]
        tokens = seq.tokens[start:end]
        if drafts:
            tokens.extend([UNREAD_TOKEN] * (end - start - len(tokens)) + [*drafts])
        batch.tokens.data[first : first + len(tokens)] = tokens
    if scored:
        batch.num_scored[...] = len(scored)
        batch.scored_tokens[: len(scored)] = scored
        batch.scored_targets[: len(scored)] = targets
