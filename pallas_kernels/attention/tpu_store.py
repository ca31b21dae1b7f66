"""Writes prompts' keys and values into the KV cache, in place and a tile at a time.

XLA's scatter goes row by row, and a row of a 16-bit page is only part of a word.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jax_engine.pallas_kernels.attention.interface import AttentionMetadata
from jax_engine.pallas_kernels.numerics import ceil_div, pad_axis
from jax_engine.pallas_kernels.overlaps import find_overlaps
from jax_engine.pallas_kernels.tpu_generations import (
    LANES,
    SUBLANES,
    Ref,
    TpuGeneration,
    interpreter,
)


class _Pieces(NamedTuple):
    """Work items: each is one sequence's new tokens in one stretch (up to 128 rows) of a page."""

    layer: Ref  # [1]
    pages: Ref  # [pieces]
    stretches: Ref  # [pieces]: within the page
    tokens: Ref  # [pieces]: the token for the stretch's first row, plus one stretch
    lows: Ref  # [pieces]: the rows to write
    highs: Ref  # [pieces]


def tile_rows(entries: Ref) -> int:
    """Only the interpreter takes pages that are smaller than a tile."""
    return math.gcd(SUBLANES * 4 // entries.dtype.itemsize, entries.shape[4])


def as_bits(entries: jax.Array) -> jax.Array:
    """Widened to int32, in which every generation can move and select rows."""
    narrow = jax.lax.bitcast_convert_type(entries, jnp.dtype(f"int{8 * entries.dtype.itemsize}"))
    return narrow.astype(jnp.int32)


def merge_rows(
    entries: jax.Array,  # [rows, lanes]
    bits: jax.Array,  # [rows or 1, lanes]
    low: jax.Array,
    high: jax.Array,
) -> jax.Array:
    rows = jax.lax.broadcasted_iota(jnp.int32, entries.shape, 0)
    merged = jnp.where((rows >= low) & (rows < high), bits, as_bits(entries))
    narrow = merged.astype(jnp.dtype(f"int{8 * entries.dtype.itemsize}"))
    return jax.lax.bitcast_convert_type(narrow, entries.dtype)


def store_prompts(
    bits: jax.Array,  # [kv_heads, columns, tokens, LANES]
    entries: jax.Array,  # [layers, pages, kv_heads, columns, page_size, LANES]
    layer: jax.Array,
    metadata: AttentionMetadata,
    lengths: jax.Array,  # [seqs]: the new tokens of those to store, and 0 for the others
    generation: TpuGeneration,
    interpret: bool,
) -> jax.Array:
    (kv_heads, columns, num_tokens, _), page_size = bits.shape, entries.shape[4]
    size = math.gcd(page_size, LANES)
    most_heads = max(1, generation.block_bytes // (32 * size * columns * LANES))
    heads = max(n for n in range(1, most_heads + 1) if kv_heads % n == 0)

    firsts = metadata.kv_lens - lengths
    most = min(num_tokens, ceil_div(num_tokens, size) + 2 * len(lengths))
    count, seqs, stretches = find_overlaps(firsts, metadata.kv_lens, size, most)
    # With nothing to store, the grid's one step writes page 0 back as it was.
    is_live, starts = jnp.arange(most) < count, stretches * size
    lows = firsts[seqs] - starts
    pieces = _Pieces(
        layer.reshape(1),
        *(
            jnp.where(is_live, values, 0)
            for values in (
                metadata.page_table[seqs, starts // page_size],
                stretches % (page_size // size),
                metadata.query_starts[seqs] - lows + size,
                lows,
                metadata.kv_lens[seqs] - starts,
            )
        ),
    )
    last_block = ceil_div(num_tokens, size) - 1

    def token_block(offset: int) -> pl.BlockSpec:
        def place(head: Any, piece: Any, pieces: _Pieces) -> tuple[Any, ...]:
            return head, 0, jnp.clip(pieces.tokens[piece] // size + offset, 0, last_block), 0

        return pl.BlockSpec((heads, columns, size, LANES), place)

    stretch = pl.BlockSpec(
        (None, None, heads, columns, size, LANES),
        lambda head, i, pieces: (pieces.layer[0], pieces.pages[i], head, 0, pieces.stretches[i], 0),
    )
    bits = pad_axis(bits, 2, (last_block + 1) * size)
    return pl.pallas_call(
        _kernel,
        out_shape=jax.ShapeDtypeStruct(entries.shape, entries.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(kv_heads // heads, jnp.maximum(count, 1)),
            in_specs=[token_block(-1), token_block(0), stretch],
            out_specs=stretch,
        ),
        input_output_aliases={len(pieces) + 2: 0},
        compiler_params=generation.compiler_params("parallel", "arbitrary"),
        interpret=interpreter(interpret),
        name="store_prompts",
    )(pieces, bits, bits, entries)


def _kernel(pieces: _Pieces, earlier: Ref, later: Ref, old: Ref, out: Ref) -> None:
    """All four are [heads, columns, rows, LANES]. The new rows straddle two blocks of tokens."""
    piece, (heads, columns, size, _) = pl.program_id(1), old.shape
    offset = pieces.tokens[piece] % size
    is_in_earlier = jax.lax.broadcasted_iota(jnp.int32, (size, LANES), 0) >= offset

    @pl.loop(0, heads)
    def each_head(head: jax.Array) -> None:
        for at in ((head, column) for column in range(columns)):
            rows = jnp.where(is_in_earlier, earlier[at], later[at])
            rows = pltpu.roll(rows, (size - offset) % size, axis=0)
            out[at] = merge_rows(old[at], rows, pieces.lows[piece], pieces.highs[piece])
