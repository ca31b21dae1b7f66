"""A step's input: one buffer of 32-bit words, so that it reaches the device in one transfer.

The buffer has the same size in every step. Each program slices off what its bucket needs, so the
forward pass and the heads are compiled apart and their counts add.
"""

import functools
import itertools
import math
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple

import jax
import jax.numpy as jnp

from jax_engine.kv_cache.config import KVCacheConfig
from jax_engine.models_flax.batch_fields import BatchField
from jax_engine.models_flax.context import ModelInputs
from jax_engine.pallas_kernels.attention.interface import AttentionMetadata
from jax_engine.sampling.metadata import SamplingMetadata
from jax_engine.scheduler.runner_interface import Array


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
    """Where each field lies in the buffer."""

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
