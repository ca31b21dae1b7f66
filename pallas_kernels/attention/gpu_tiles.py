"""Divides a step's attention among thread blocks. The result serves every layer.

A row is one query head of one token, and a tile is 64 rows of one sequence. A tile with a long
context is split into several work items, each over a part of the keys.
"""

import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_engine.pallas_kernels.attention.interface import AttentionMetadata
from jax_engine.pallas_kernels.gpu_generations import Gpu
from jax_engine.pallas_kernels.overlaps import find_overlaps

ROWS = 64  # Of queries in a tile, and of keys in a block: what one tensor core instruction takes.
_LEAST_SPLIT_KEYS = 256
# Merging reads every token's result as many times as any may be split. This bounds that work.
_MOST_TOKEN_SPLITS = 1024


class GpuBlocks(NamedTuple):
    """The kernel's block sizes on one card."""

    gpu: Gpu
    width: int  # Of a query or key.
    out_width: int  # Of a value.
    value_width: int  # What one thread block sums of a value.
    rows_in_copy: int
    stages: int  # Blocks in flight.
    converts: bool  # Whether keys and values need converting before the tensor cores read them.
    has_spare: bool  # Whether softmax weights need shared memory of their own.
    shared_bytes: int


class WorkItems(NamedTuple):
    """A tile and a split of its keys, for each thread block. Each array is [items]."""

    seqs: Any
    first_rows: Any  # Among the step's rows.
    shifts: Any  # The tile's row `r` is at position `(r + shift) // group`.
    ends: Any  # One past the last position that the tile sees. 0 for an item that is padding.
    splits: Any  # Of the tile.
    split: Any  # Which of those this is.


class Schedule(NamedTuple):
    """A step's work items, and where each token finds their results."""

    items: WorkItems
    # Where each split of each row is among the items' rows. A row with fewer repeats its last.
    places: jax.Array  # [tokens, group, most splits]
    bias: jax.Array  # [tokens, group, most splits]: -inf for such a repeat, and otherwise 0


def make_schedule(
    metadata: AttentionMetadata,
    group: int,
    wanted_items: int,  # Enough to fill the card.
    causal: bool,
) -> Schedule:
    num_tokens, lengths = len(metadata.positions), metadata.query_lens
    most_tiles = (num_tokens * group + min(len(lengths), num_tokens) * (ROWS - 1)) // ROWS
    count, seqs, numbers = find_overlaps(jnp.zeros_like(lengths), lengths * group, ROWS, most_tiles)
    kv_lens = metadata.kv_lens[seqs]
    shifts = (kv_lens - lengths[seqs]) * group + numbers * ROWS
    ends = jnp.minimum((shifts + ROWS - 1) // group + 1, kv_lens) if causal else kv_lens
    ends = jnp.where(jnp.arange(most_tiles) < count, ends, 0)

    most_splits = max(1, min(wanted_items, _MOST_TOKEN_SPLITS // num_tokens))
    split_keys = jnp.maximum((ends // wanted_items).sum() + most_tiles, _LEAST_SPLIT_KEYS)
    splits = jnp.minimum(-(-ends // split_keys), most_splits)
    most_items = most_tiles + wanted_items * (most_splits > 1)
    total, tiles, split = find_overlaps(jnp.zeros_like(splits), splits, 1, most_items)
    items = WorkItems(
        seqs=seqs[tiles],
        first_rows=(metadata.query_starts[seqs] * group + numbers * ROWS)[tiles],
        shifts=shifts[tiles],
        ends=jnp.where(jnp.arange(most_items) < total, ends[tiles], 0),
        splits=jnp.maximum(splits[tiles], 1),
        split=split,
    )

    tokens, seq_tiles = jnp.arange(num_tokens), -(-lengths * group // ROWS)
    in_seq = tokens - metadata.query_starts[metadata.token_seqs]
    rows = in_seq[:, None] * group + jnp.arange(group)[None]
    own = (jnp.cumsum(seq_tiles) - seq_tiles)[metadata.token_seqs][:, None] + rows // ROWS
    each, own_splits = jnp.arange(most_splits)[None, None], splits[own][..., None]
    own_items = jnp.cumsum(splits)[own][..., None] + jnp.minimum(each - own_splits, -1)
    places = jnp.clip(own_items, 0, most_items - 1) * ROWS + rows[..., None] % ROWS
    return Schedule(items, places, jnp.where(each < own_splits, 0, -jnp.inf))


def merge_splits(
    results: jax.Array,  # [kv_heads, items * ROWS, width]
    log_totals: jax.Array,  # [kv_heads, items * ROWS]: the logarithms of the softmax sums
    schedule: Schedule,
    sinks: jax.Array | None,  # [kv_heads * group]
) -> jax.Array:  # [tokens, kv_heads, group, width] float32
    heads, places = jnp.arange(len(results)).reshape(1, -1, 1, 1), schedule.places[:, None]

    def result(split: int) -> jax.Array:
        return results.at[heads[..., 0], places[..., split]].get(mode="promise_in_bounds")

    if places.shape[-1] == 1 and sinks is None:
        return result(0)
    logs = log_totals.at[heads, places].get(mode="promise_in_bounds") + schedule.bias[:, None]
    if sinks is not None:  # A sink is one more split, whose result is zero.
        sunk = jnp.broadcast_to(sinks.reshape(1, len(results), -1, 1), (*logs.shape[:-1], 1))
        logs = jnp.concatenate([logs, sunk], axis=-1)
    weights = jax.nn.softmax(logs)
    # These additions fuse into one launch. For a reduction, XLA would first transpose its input.
    terms = (weights[..., split, None] * result(split) for split in range(places.shape[-1]))
    return functools.reduce(operator.add, terms)
