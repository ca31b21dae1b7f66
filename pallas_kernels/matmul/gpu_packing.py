"""How the CUDA kernel lays out quantized weights, and how it divides its work.

A panel holds 128 outputs: a block of codes for each step of the kernel, and then a line of words
for each group. A block is [128 outputs, span] words, and field `f` of its words holds `span`
consecutive inputs. So one mask turns a block into a tensor core's operand, all from one group.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_engine.pallas_kernels.gpu_generations import Gpu
from jax_engine.pallas_kernels.matmul.quantization import CodedMatrix, Quantization, pack_fields
from jax_engine.pallas_kernels.matmul.xla import group_words, scaled_values
from jax_engine.pallas_kernels.numerics import Array, ceil_div, pad_axis, pad_to, round_up

PANEL = 128
_LEAST_SPAN, _MOST_SPAN = 16, 32  # The tensor cores take 16 inputs at a time.


@dataclass(frozen=True)
class Packing:
    """The padded sizes of one quantized matrix, and its conversion to and from panels."""

    layout: Quantization
    inputs: int

    @property
    def span(self) -> int:
        is_small = self._real_groups > 1 and self._real_group_size <= _LEAST_SPAN
        # A short step has few scales to hold in registers, and pads gpt-oss's 2,880 inputs less.
        return _LEAST_SPAN if is_small or self.layout.has_factors else _MOST_SPAN

    @property
    def step_inputs(self) -> int:
        return self.span * self.layout.per_word

    @property
    def group_size(self) -> int:
        """With padding, so that a step has whole groups or a group has whole steps."""
        size = self._real_group_size
        if self._real_groups == 1 or size > self.step_inputs:
            return round_up(size, self.step_inputs)
        return max(self.span, 1 << (size - 1).bit_length())

    @property
    def step_groups(self) -> int:
        return ceil_div(self.step_inputs, self.group_size)

    @property
    def depth(self) -> int:
        """The inputs, with all padding."""
        last = self.inputs - (self._real_groups - 1) * self._real_group_size
        return round_up((self._real_groups - 1) * self.group_size + last, self.step_inputs)

    @property
    def code_lines(self) -> int:
        return self.depth // self.layout.per_word

    @property
    def used_lines(self) -> int:
        return self.code_lines + self.layout.group_lines(ceil_div(self.depth, self.group_size))

    @property
    def lines(self) -> int:
        # Seen as rows of a block, a panel must be whole tiles of 8 rows.
        return round_up(self.used_lines, 2)

    def pad(self, array: Array) -> Array:
        """From [rows, inputs] to [rows, depth], with zeros."""
        pad, size = array.__array_namespace__().pad, self._real_group_size
        if self.group_size > size and self._real_groups > 1:
            groups = pad(array, [(0, 0), (0, -self.inputs % size)]).reshape(len(array), -1, size)
            groups = pad(groups, [(0, 0), (0, 0), (0, self.group_size - size)])
            array = groups.reshape(len(array), -1)[:, : self.depth]
        return pad(array, [(0, 0), (0, self.depth - array.shape[1])])

    def pack(self, matrix: CodedMatrix) -> np.ndarray:  # [panels, lines, PANEL] uint32
        all_groups = pad_to(
            matrix.groups, len(matrix.groups), ceil_div(self.depth, self.group_size)
        )
        arrays = matrix.codes, matrix._replace(groups=all_groups).words
        codes, groups = (np.pad(each, [(0, -len(each) % PANEL), (0, 0)]) for each in arrays)
        panels, per_word = len(codes) // PANEL, self.layout.per_word
        fields = self.pad(codes).reshape(len(codes), -1, per_word, self.span)
        words = pack_fields(fields.swapaxes(2, 3).reshape(len(codes), -1), self.layout.bits)
        blocks = words.view(np.uint32).reshape(panels, PANEL, -1, self.span).swapaxes(1, 2)
        packed = np.zeros((panels, self.lines, PANEL), np.uint32)
        packed[:, : self.code_lines] = blocks.reshape(panels, -1, PANEL)
        group_lines = slice(self.code_lines, self.used_lines)
        packed[:, group_lines] = groups.reshape(panels, PANEL, -1).swapaxes(1, 2)
        return packed

    def output_in_panel(self) -> np.ndarray:  # [lines, PANEL]: whose each word is
        numbers = np.arange(self.lines * PANEL).reshape(-1, PANEL)
        numbers[: self.code_lines] //= self.span
        return numbers % PANEL

    def dequantize(self, panels: jax.Array) -> jax.Array:
        """From [panels, lines, PANEL] to [panels * PANEL, depth] float32."""
        count, bits, groups = len(panels), self.layout.bits, ceil_div(self.depth, self.group_size)
        blocks = panels[:, : self.code_lines].reshape(count, -1, PANEL, 1, self.span).swapaxes(1, 2)
        shifts = jnp.arange(0, 32, bits, dtype=jnp.uint32).reshape(1, 1, 1, -1, 1)
        codes = (blocks >> shifts & np.uint32((1 << bits) - 1)).reshape(count, PANEL, -1)
        codes = pad_axis(codes, 2, groups * self.group_size).reshape(count, PANEL, groups, -1)
        words = group_words(self.layout, panels[:, self.code_lines : self.used_lines], groups)
        weights = scaled_values(self.layout, codes, words.swapaxes(1, 2)[..., None])
        return weights.reshape(count * PANEL, -1)[:, : self.depth]

    @property
    def _real_groups(self) -> int:
        return self.layout.num_groups(self.inputs)

    @property
    def _real_group_size(self) -> int:
        return min(self.layout.group_size or self.inputs, self.inputs)


class Tiles(NamedTuple):
    """Tiles of rows, each for one matrix. A matrix's first may begin with another's rows.

    If one matrix takes all the rows, only `matrices` is set.
    """

    count: Any  # [1]
    matrices: Any  # [tiles]: in the stack
    shifts: Any  # [tiles]: from its first row among the input's, to that among the tiles'


@dataclass(frozen=True, kw_only=True)
class MatmulBlocks:
    """How the kernel divides a matmul."""

    gpu: Gpu
    dtype: np.dtype
    packing: Packing | None  # None if the weights are dense.
    tile_rows: int
    tiles: int  # At most.
    panels: int
    step_inputs: int
    steps: int
    splits: int  # Thread blocks that share a tile's and a panel's steps.
    stages: int  # Steps in flight.
