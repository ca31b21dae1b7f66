"""A step's input: one buffer of 32-bit words, so that it reaches the device in one transfer.

The buffer has the same size in every step. Each program slices off what its bucket needs, so the
trunk and the heads are compiled apart and their counts add.
"""

import math
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple

import jax
import numpy as np

from jax_engine.pallas_kernels.attention.interface import RaggedLayout
from jax_engine.sampling_params import SamplingParams
from jax_engine.scheduling.request import Chunk, Plan
from jax_engine.scheduling.runner_interface import Array
from jax_engine.scheduling.scheduler import Limits

# Stands for a token that the host has not read yet. The device has it in the request's slot.
UNREAD_TOKEN = -1


class Rows(NamedTuple, Generic[Array]):
    """The chunks that sample. Each array is [rows], and padding rows are zero."""

    tokens: Array  # Where in the step's tokens the chunk ends.
    slots: Array
    positions: Array
    key_high: Array
    key_low: Array
    uses_slot_tables: Array
    wants_logprobs: Array
    top_k: Array
    top_p: Array
    min_p: Array
    temperature: Array
    repetition_penalty: Array
    frequency_penalty: Array
    presence_penalty: Array


_FLOAT_FIELDS = Rows._fields[Rows._fields.index("top_p") :]


class Batch(NamedTuple, Generic[Array]):
    num_seqs: Array  # []
    num_rows: Array  # []
    num_scored: Array  # []
    query_starts: Array  # [max_seqs + 1]
    kv_lens: Array  # [max_seqs]
    slots: Array  # [max_seqs]
    is_long: Array  # [max_seqs]
    second_texts: Array  # [max_seqs]: the position where the tokens of type 1 begin
    tokens: Array  # [max_tokens]
    token_seqs: Array  # [max_tokens]
    positions: Array  # [max_tokens]
    scored_tokens: Array  # [max_tokens]: the step's tokens that predict a prompt token
    scored_targets: Array  # [max_tokens]
    rows: Array  # [fields of Rows, max_seqs]
    page_table: Array  # [max_seqs, pages_per_seq]


def uses_slot_tables(params: SamplingParams) -> bool:
    penalizes = (
        params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty
    )
    return bool(penalizes or params.logit_bias or params.allowed_token_ids)


def ragged_layout(batch: Batch[jax.Array], tokens: int) -> RaggedLayout:
    seqs = min(tokens, len(batch.kv_lens))
    return RaggedLayout(
        num_seqs=batch.num_seqs,
        query_starts=batch.query_starts[: seqs + 1],
        kv_lens=batch.kv_lens[:seqs],
        page_table=batch.page_table[:seqs],
        token_seqs=batch.token_seqs[:tokens],
        positions=batch.positions[:tokens],
    )


def row_views(table: Array) -> Rows[Array]:
    """Names the fields of `table` [fields of Rows, rows]."""
    fields = zip(Rows._fields, table, strict=True)
    return Rows(*(row.view(np.float32) if name in _FLOAT_FIELDS else row for name, row in fields))


@dataclass(frozen=True)
class BatchFormat:
    limits: Limits

    @property
    def num_words(self) -> int:
        return sum(map(math.prod, self._shapes()))

    def unpack(self, words: Array) -> Batch[Array]:
        fields: list[Any] = []
        offset = 0
        for shape in self._shapes():
            fields.append(words[offset : offset + math.prod(shape)].reshape(shape))
            offset += math.prod(shape)
        return Batch(*fields)

    def pack(self, plan: Plan) -> np.ndarray:
        words = np.zeros(self.num_words, np.int32)
        batch, chunks = self.unpack(words), plan.chunks
        count = len(chunks)
        kv_lens = np.array([chunk.end for chunk in chunks])
        lengths = kv_lens - [chunk.start for chunk in chunks]
        ends = np.cumsum(lengths)
        total = ends[-1]

        batch.num_seqs[...] = count
        batch.query_starts[1 : count + 1] = ends
        batch.kv_lens[:count] = kv_lens
        batch.slots[:count] = [chunk.slot for chunk in chunks]
        batch.is_long[:count] = [chunk.request.is_long for chunk in chunks]
        batch.second_texts[:count] = [chunk.request.second_text or chunk.end for chunk in chunks]
        batch.token_seqs[:total] = np.repeat(np.arange(count), lengths)
        batch.positions[:total] = np.arange(total) + np.repeat(kv_lens - ends, lengths)
        tokens: list[int] = []
        scored: list[int] = []
        targets: list[int] = []
        for seq, chunk in enumerate(chunks):
            request = chunk.request
            batch.page_table[seq, : len(request.pages)] = request.pages
            if chunk.scored:
                scored += (len(tokens) + position - chunk.start for position in chunk.scored)
                # A pooling model also scores the last position, which has no next token.
                following = request.tokens[chunk.scored.start + 1 : chunk.scored.stop + 1]
                targets += following + [0] * (len(chunk.scored) - len(following))
            tokens += request.tokens[chunk.start : chunk.end] or [UNREAD_TOKEN]
        batch.tokens[:total] = tokens
        batch.num_scored[...] = len(scored)
        batch.scored_tokens[: len(scored)] = scored
        batch.scored_targets[: len(scored)] = targets

        last_tokens = ends[[chunk.samples for chunk in chunks]] - 1
        batch.num_rows[...] = len(last_tokens)
        _fill_rows(row_views(batch.rows[:, : len(last_tokens)]), plan.sampling, last_tokens)
        return words

    def _shapes(self) -> list[tuple[int, ...]]:
        seqs, tokens = self.limits.max_seqs, self.limits.max_tokens
        pages = self.limits.pages_for(self.limits.max_model_len)
        per_seq = [(seqs + 1,), *[(seqs,)] * 4]
        return [*[()] * 3, *per_seq, *[(tokens,)] * 5, (len(Rows._fields), seqs), (seqs, pages)]


def _fill_rows(rows: Rows[np.ndarray], chunks: list[Chunk], last_tokens: np.ndarray) -> None:
    params = [chunk.request.params for chunk in chunks]
    rows.tokens[:] = last_tokens
    rows.slots[:] = [chunk.slot for chunk in chunks]
    rows.positions[:] = [chunk.end for chunk in chunks]
    rows.key_high[:] = [chunk.request.noise_key[0] for chunk in chunks]
    rows.key_low[:] = [chunk.request.noise_key[1] for chunk in chunks]
    rows.uses_slot_tables[:] = [uses_slot_tables(each) for each in params]
    rows.wants_logprobs[:] = [each.logprobs is not None for each in params]
    for name in ("top_k", *_FLOAT_FIELDS):
        getattr(rows, name)[:] = [getattr(each, name) for each in params]
