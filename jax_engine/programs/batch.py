"""A step's input: one buffer of 32-bit words, so that it reaches the device in one transfer.

The buffer has the same size in every step. Each program slices off what its bucket needs, so the
forward pass and the heads are compiled apart and their counts add.
"""

import functools
import itertools
import math
from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_engine.kv_cache.config import KVCacheConfig
from jax_engine.models_flax.batch_fields import BatchField
from jax_engine.models_flax.context import ModelInputs
from jax_engine.pallas_kernels.attention.interface import AttentionMetadata
from jax_engine.sampling.metadata import SamplingMetadata, fill_rows
from jax_engine.scheduler.runner_interface import Array
from jax_engine.scheduler.sequence import UNREAD_TOKEN, Chunk, SchedulerOutput


class Batch(NamedTuple, Generic[Array]):
    """Views of the buffer."""

    num_seqs: Array  # []
    num_rows: Array  # []
    num_scored: Array  # []
    query_starts: Array  # [seqs + 1]
    kv_lens: Array  # [seqs]
    slots: Array  # [seqs]
    tokens: Array  # [tokens]
    token_seqs: Array  # [tokens]
    positions: Array  # [tokens]
    scored_tokens: Array  # [tokens]: the step's tokens that predict a prompt token
    scored_targets: Array  # [tokens]
    rows: Array  # [fields of SamplingMetadata, rows]
    block_tables: list[Array]  # For each cache group, [seqs, max_blocks, pages_per_block].
    fields: dict[BatchField, Array]  # [tokens] or [seqs]
    pages_per_seq: int  # Of a page table.


@dataclass(frozen=True)
class BatchFormat:
    """Packs a step on the host, and unpacks it on either side."""

    max_num_seqs: int
    cache: KVCacheConfig
    fields: tuple[BatchField, ...] = ()
    max_rows: int | None = None  # If drafts need more than one for each sequence.

    @property
    def num_words(self) -> int:
        return self._places[-1][0].stop

    @property
    def shapes(self) -> object:
        """All that `unpack` goes by."""
        return self._places, self.fields, self.cache.blocks_for(self.cache.max_model_len)

    def unpack(self, words: Array) -> Batch[Array]:
        views: list[Any] = [words[place].reshape(shape) for place, shape in self._places]
        fields = {field: views.pop() for field in reversed(self.fields)}
        tables = [views.pop() for _ in self.cache.groups][::-1]
        views += tables, fields, self.cache.blocks_for(self.cache.max_model_len)
        return Batch(*views)

    def pack(
        self, output: SchedulerOutput, *, with_fields: bool = True
    ) -> tuple[np.ndarray, Batch[np.ndarray]]:
        """The buffer, and its views."""
        words = np.zeros(self.num_words, np.int32)
        batch, [count] = self.unpack(words), output.chunk_counts
        if not count:  # An idle replica.
            return words, batch
        decodes, others = output.decodes, output.others
        seqs, first = decodes.seqs + [chunk.seq for chunk in others], len(decodes.seqs)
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
            _fill_pages(table, [seq.block_tables[group].pages for seq in seqs])
        chunks = output.chunks if batch.fields and with_fields else []
        for field, values in batch.fields.items():
            edges = batch.query_starts.tolist() if field.per == "token" else range(count + 1)
            for chunk, start, stop in zip(chunks, edges, edges[1:], strict=False):
                values[start:stop] = field.fill(chunk)
        [batch.num_rows[...]] = output.row_counts
        counts = samples + num_drafts
        places = np.array([stops - 1 - num_drafts, ends, np.zeros_like(ends), slots])
        places = places.repeat(counts, axis=1)
        if num_drafts.any():
            places[:3] += np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
            fill_rows(batch.rows, [seqs[n] for n in np.arange(count).repeat(counts)], places)
        else:
            fill_rows(batch.rows, itertools.compress(seqs, samples.tolist()), places)
        return words, batch

    @functools.cached_property
    def _places(self) -> list[tuple[slice, tuple[int, ...]]]:
        seqs, tokens, cache = self.max_num_seqs, self.cache.max_num_batched_tokens, self.cache
        shapes = [
            *[()] * 3,
            *[(seqs + 1,), (seqs,), (seqs,)],
            *[(tokens,)] * 5,
            (len(SamplingMetadata._fields), self.max_rows or seqs),
            *((seqs, cache.max_blocks(group), group.pages_per_block) for group in cache.groups),
            *((tokens if field.per == "token" else seqs,) for field in self.fields),
        ]
        edges = itertools.pairwise(itertools.accumulate(map(math.prod, shapes), initial=0))
        return [(slice(*edge), shape) for edge, shape in zip(edges, shapes, strict=True)]


def model_inputs(batch: Batch[jax.Array], tokens: int) -> ModelInputs:
    """For a bucket of `tokens`. A sliding group sends a ring of pages, which is unrolled here."""
    seqs, width = min(tokens, len(batch.kv_lens)), batch.pages_per_seq
    tables = tuple(
        jnp.tile(ring[:seqs, :, page], (1, -(-width // ring.shape[1])))[:, :width]
        for ring in batch.block_tables
        for page in range(ring.shape[2])
    )
    metadata = AttentionMetadata(
        num_seqs=batch.num_seqs,
        query_starts=batch.query_starts[: seqs + 1],
        kv_lens=batch.kv_lens[:seqs],
        page_table=tables[0],
        token_seqs=batch.token_seqs[:tokens],
        positions=batch.positions[:tokens],
    )
    fields = {
        field.name: values[:tokens] if field.per == "token" else values[metadata.token_seqs]
        for field, values in batch.fields.items()
    }
    return ModelInputs(batch.tokens[:tokens], fields, metadata, tables)


def _fill_pages(table: np.ndarray, pages: list["array[int]"]) -> None:
    """`table` is [seqs, max_blocks, pages_per_block]."""
    counts = np.fromiter(map(len, pages), np.int32, len(pages))
    rows = table.reshape(len(table), -1)[: len(pages), : counts.max()]
    rows[np.arange(rows.shape[1]) < counts[:, None]] = np.frombuffer(b"".join(pages), np.int32)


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
