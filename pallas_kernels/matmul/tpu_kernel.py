"""The Pallas TPU kernel of quantized and grouped matmuls.

A grid step multiplies a tile of rows by a block of one matrix's panels. Codes are unpacked in
vector registers, a chunk at a time, so the weights cross from HBM only in their packed form.
"""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jax_engine.pallas_kernels.matmul.quantization import TABLES, Quantization
from jax_engine.pallas_kernels.matmul.small_floats import (
    e2m1_values,
    e4m3_values,
    scale_words,
    signed,
)
from jax_engine.pallas_kernels.numerics import as_float, look_up, pad_axis, precision_for, round_up
from jax_engine.pallas_kernels.tpu_generations import LANES, SUBLANES, Ref

_CHUNK_INPUTS = 512


class Visits(NamedTuple):
    """The matrix and the tile of rows for each grid step."""

    first: Ref  # [1]: matrix 0's index in the stack
    matrices: Ref  # [visits]
    tiles: Ref  # [visits]
    row_starts: Ref  # [matrices]
    row_ends: Ref  # [matrices]


@dataclass(frozen=True)
class Chunks:
    """Cuts a panel's lines of codes into stretches of whole groups and whole tiles.

    A line has a word for each output, with the codes of several inputs. Shifting a chunk's words
    gives every word's first code, then every word's second, and so on. So the activations are put
    in that order, and no weight has to move between rows.
    """

    layout: Quantization
    lines: int
    size: int  # The last chunk may have fewer lines.
    groups: int

    @classmethod
    def of(cls, layout: Quantization, inputs: int) -> "Chunks":
        groups = layout.num_groups(inputs)
        group_lines = (layout.group_size or 0) // layout.per_word if groups > 1 else 1
        unit = math.lcm(SUBLANES, LANES // layout.per_word, group_lines)
        lines = round_up(layout.depth(inputs) // layout.per_word, unit)
        return cls(layout, lines, round_up(_CHUNK_INPUTS // layout.per_word, unit), groups)

    def reorder(self, x: jax.Array) -> jax.Array:  # [rows, inputs] -> [rows, lines * per_word]
        per_word = self.layout.per_word
        x = pad_axis(x, 1, self.lines * per_word)
        whole, tail = jnp.split(x, [self.lines // self.size * self.size * per_word], axis=1)
        parts = [
            part.reshape(len(x), -1, lines, per_word).swapaxes(2, 3).reshape(part.shape)
            for part, lines in ((whole, self.size), (tail, self.lines % self.size))
            if part.size
        ]
        return jnp.concatenate(parts, axis=1)


def kernel(
    visits: Visits,
    x: Ref,  # [rows, inputs]
    panels: Ref,  # [panels, lines, LANES]
    out: Ref,  # [rows, panels * LANES]
    sums: Ref,  # Like `out`.
    *,
    chunks: Chunks | None,  # None if the weights are dense.
) -> None:
    visit, per_line = pl.program_id(1), chunks.layout.per_word if chunks else 1
    lines, size = (chunks.lines, chunks.size) if chunks else (panels.shape[1], _CHUNK_INPUTS)

    def add_chunk(first: jax.Array | int, count: int) -> None:
        def weights_of(panel: int) -> jax.Array:
            if chunks is None:
                return panels[panel, pl.ds(first, count)]
            return _unpack(chunks, panels.at[panel], first, count).astype(x.dtype)

        weights = jnp.concatenate([weights_of(panel) for panel in range(len(panels))], axis=1)
        start = first * per_line
        start = start if isinstance(start, int) else pl.multiple_of(start, LANES)
        inputs = x[:, pl.ds(start, count * per_line)]
        sums[...] += jnp.dot(
            inputs, weights, precision=precision_for(x.dtype), preferred_element_type=jnp.float32
        )

    sums[...] = jnp.zeros_like(sums)
    if lines >= size:
        pl.loop(0, lines // size)(lambda index: add_chunk(pl.multiple_of(index * size, size), size))
    if lines % size:
        add_chunk(lines - lines % size, lines % size)

    result = sums[...]
    if chunks is not None and _scales_after(chunks):
        last = panels.shape[1] - 1
        words = jnp.concatenate([panels[i, last : last + 1] for i in range(len(panels))], axis=1)
        result *= _scale_in(chunks.layout, signed(words))
    matrix = visits.matrices[visit]
    rows = visits.tiles[visit] * len(out) + jax.lax.broadcasted_iota(jnp.int32, out.shape, 0)
    is_own = (rows >= visits.row_starts[matrix]) & (rows < visits.row_ends[matrix])
    out[...] = jnp.where(is_own, result, out[...])


def _scales_after(chunks: Chunks) -> bool:
    """With one scale for each output, the sums are scaled and not each weight."""
    return chunks.groups == 1 and chunks.layout.zeros != "offset" and not chunks.layout.has_factors


def _scale_in(layout: Quantization, words: jax.Array) -> jax.Array:
    spare_bits = {"none": 0, "point": layout.bits, "offset": 16}[layout.zeros]
    return as_float(words & -(1 << spare_bits) if spare_bits else words)


def _unpack(chunks: Chunks, panel: Ref, first: jax.Array | int, count: int) -> jax.Array:
    """Lines `first` on, as weights [count * per_word, LANES] in float32."""
    layout, bits = chunks.layout, chunks.layout.bits
    words, groups = signed(panel[pl.ds(first, count)]), _group_words(chunks, panel, first, count)
    scales, mask = _scale_in(layout, groups), (1 << bits) - 1
    if layout.codes.startswith("int") and layout.zeros != "point":
        # Flipping each code's top bit makes it two's complement, which a shift can sign-extend.
        words ^= sum(1 << field - 1 for field in range(bits, 32, bits)) - 2**31

    def weights(field: int) -> jax.Array:
        at_top = words << 32 - bits * (field + 1)
        if layout.zeros == "point":
            values = ((words >> bits * field & mask) - (groups & mask)).astype(jnp.float32)
        elif layout.codes == "fp8":
            values = e4m3_values(at_top)
        elif layout.codes == "e2m1":
            values = e2m1_values(at_top)
        elif table := TABLES.get(layout.codes):
            codes = words >> bits * field
            values = jnp.asarray(look_up(table, lambda bit: codes & 1 << bit != 0), jnp.float32)
        else:
            values = (at_top >> 32 - bits).astype(jnp.float32)
        if _scales_after(chunks):
            return values
        values *= scales
        return values + as_float(groups << 16) if layout.zeros == "offset" else values

    return jnp.concatenate([weights(field) for field in range(layout.per_word)])


def _group_words(chunks: Chunks, panel: Ref, first: jax.Array | int, count: int) -> jax.Array:
    """The word of each line's group: [count, LANES], or [1, LANES] if all share one."""
    last, layout = panel.shape[0] - 1, chunks.layout
    if chunks.groups == 1 and not layout.has_factors:
        return signed(panel[last : last + 1])
    group_lines = (layout.group_size or 0) // layout.per_word
    first_group = jax.lax.div(first, jnp.int32(group_lines))
    first_row = panel.shape[0] - layout.group_lines(chunks.groups)
    if not layout.has_factors:
        first_row += first_group

    @functools.cache
    def four_scales(line: int) -> jax.Array:  # A chunk starts at a multiple of four groups.
        row = jnp.minimum(first_row + (first_group >> 2) + line, last - 1)
        return signed(panel[pl.ds(row, 1)])

    @functools.cache
    def spread(group: int) -> jax.Array:
        if layout.has_factors:
            factors = signed(panel[last : last + 1])
            row = scale_words(layout.scales, four_scales(group // 4), group % 4, factors)
        else:  # Padding takes the last.
            row = signed(panel[pl.ds(jnp.minimum(first_row + group, last), 1)])
        return jnp.broadcast_to(row, (SUBLANES, LANES))

    sublanes, tiles = jax.lax.broadcasted_iota(jnp.int32, (SUBLANES, LANES), 0), []
    for top in range(0, count, SUBLANES):
        tile = spread(top // group_lines)
        for line in range(top + 1, top + SUBLANES):
            if line % group_lines == 0:
                tile = jnp.where(sublanes >= line - top, spread(line // group_lines), tile)
        tiles.append(tile)
    return jnp.concatenate(tiles)
