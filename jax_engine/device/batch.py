"""A step's input: one buffer of 32-bit words, so that it reaches the device in one transfer.

The buffer has the same size in every step. Each program slices off what its bucket needs, so the
trunk and the heads are compiled apart and their counts add.
"""

import functools
import itertools
import math
from array import array
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple

import jax
import numpy as np

from jax_engine.pallas_kernels.attention.interface import RaggedLayout
from jax_engine.sampling_params import SamplingParams
from jax_engine.scheduling.request import Chunk, Plan, Request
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


_FIRST_SETTING = Rows._fields.index("key_high")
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
        return self._fields[-1][0].stop

    def unpack(self, words: Array) -> Batch[Array]:
        fields: list[Any] = [words[place].reshape(shape) for place, shape in self._fields]
        return Batch(*fields)

    def pack(self, plan: Plan) -> np.ndarray:
        words = np.zeros(self.num_words, np.int32)
        batch, count = self.unpack(words), len(plan.chunks)
        requests, slots, starts, ends, samples, _, drafts = zip(*plan.chunks, strict=True)
        num_drafts = np.fromiter(map(len, drafts), np.int32, count)
        kv_lens = num_drafts + ends
        lengths = kv_lens - starts
        stops = lengths.cumsum()
        total = stops[-1]

        batch.num_seqs[...] = count
        batch.query_starts[1 : count + 1] = stops
        batch.kv_lens[:count] = kv_lens
        batch.slots[:count] = slots
        batch.is_long[:count] = [each.is_long for each in requests]
        batch.second_texts[:count] = [each.second_text or each.max_length for each in requests]
        batch.token_seqs[:total] = np.arange(count).repeat(lengths)
        batch.positions[:total] = np.arange(total) + (kv_lens - stops).repeat(lengths)
        tokens: list[int] = []
        scored: list[int] = []
        targets: list[int] = []
        # A memoryview takes a short slice several times faster than NumPy does.
        table, width = batch.page_table.ravel().data, batch.page_table.shape[1]
        for seq, (request, _, start, end, _, own, guesses) in enumerate(plan.chunks):
            table[seq * width : seq * width + len(request.pages)] = request.pages
            if own:
                scored += (len(tokens) + position - start for position in own)
                # A pooling model also scores the last position, which has no next token.
                following = request.tokens[own.start + 1 : own.stop + 1]
                targets += [*following, *[0] * (len(own) - len(following))]
            tokens += request.tokens[start:end] or (UNREAD_TOKEN,)
            tokens += guesses
        batch.tokens[:total] = tokens
        if scored:
            batch.num_scored[...] = len(scored)
            batch.scored_tokens[: len(scored)] = scored
            batch.scored_targets[: len(scored)] = targets
        _fill_rows(batch, plan.sampling, (stops - 1 - num_drafts).compress(samples))
        return words

    def pack_drafts(self, earlier: np.ndarray, plan: Plan) -> np.ndarray:
        """The batch `earlier`, with rows for the chunks of `plan`, which lie among its drafts."""
        words = earlier.copy()
        batch = self.unpack(words)
        ends = dict(
            zip(batch.slots[: batch.num_seqs].tolist(), batch.query_starts[1:], strict=False)
        )
        last_tokens = [ends[chunk.slot] - 1 - len(chunk.drafts) for chunk in plan.chunks]
        batch.rows[...] = 0
        _fill_rows(batch, plan.sampling, np.array(last_tokens))
        return words

    @functools.cached_property
    def _fields(self) -> list[tuple[slice, tuple[int, ...]]]:
        seqs, tokens = self.limits.max_seqs, self.limits.max_tokens
        pages = self.limits.pages_for(self.limits.max_model_len)
        per_seq = [(seqs + 1,), *[(seqs,)] * 4]
        shapes = [*[()] * 3, *per_seq, *[(tokens,)] * 5, (len(Rows._fields), seqs), (seqs, pages)]
        edges = itertools.pairwise(itertools.accumulate(map(math.prod, shapes), initial=0))
        return [(slice(*edge), shape) for edge, shape in zip(edges, shapes, strict=True)]


def _fill_rows(batch: Batch[np.ndarray], chunks: list[Chunk], last_tokens: np.ndarray) -> None:
    batch.num_rows[...] = len(chunks)
    rows = batch.rows[:, : len(chunks)]
    rows[:_FIRST_SETTING] = last_tokens, [c.slot for c in chunks], [c.end for c in chunks]
    packed = [chunk.request.packed_settings or _pack_settings(chunk.request) for chunk in chunks]
    settings = rows[_FIRST_SETTING:].T
    settings[:] = np.frombuffer(b"".join(packed), np.int32).reshape(settings.shape)


def _pack_settings(request: Request) -> bytes:
    """The fields of its row that never change."""
    params = request.params
    flags = uses_slot_tables(params), params.logprobs is not None
    integers = array("i", [*request.noise_key, *flags, params.top_k])
    floats = array("f", [getattr(params, name) for name in _FLOAT_FIELDS])
    request.packed_settings = integers.tobytes() + floats.tobytes()
    return request.packed_settings
