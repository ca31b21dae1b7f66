"""Quantized and grouped matmuls for NVIDIA's GPUs. A dense matmul of one matrix is cuBLAS's."""

import dataclasses
import functools
import operator
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jax_engine.pallas_kernels.gpu_generations import H100, Gpu
from jax_engine.pallas_kernels.matmul.gpu_packing import PANEL, MatmulBlocks, Packing, Tiles
from jax_engine.pallas_kernels.matmul.quantization import CodedMatrix
from jax_engine.pallas_kernels.matmul.xla import XlaMatmul
from jax_engine.pallas_kernels.numerics import (
    ceil_div,
    einsum,
    pad_axis,
    round_up,
    split,
    tensor_core_operand,
)

_ROW_MULTIPLE = 8  # A copy to shared memory starts at a multiple of this many rows.
_DENSE_MULTIPLE = 128  # Of inputs.
_MOST_STAGES = 4
_MOST_SPLITS = 8


@dataclass(frozen=True, kw_only=True)
class GpuMatmul(XlaMatmul):
    """A Mosaic GPU matmul that dequantizes in registers, as Marlin does."""

    gpu: Gpu = H100
    interpret: Any = None  # The GPU interpreter's parameters.
    takes_dense: bool = False  # Whether the kernel also takes unquantized weights.
    in_xla: bool = False
    # With more, it is faster to widen the matrix once and leave the matmul to cuBLAS.
    most_kernel_rows: int = 256

    @property
    def name(self) -> str:
        return "cuda"

    def for_experts(self) -> Self:
        return dataclasses.replace(self, takes_dense=True)

    def portable(self) -> Self:
        return dataclasses.replace(self, in_xla=True)

    def packed_format(self, outputs: int, inputs: int) -> jax.ShapeDtypeStruct:
        if self.quantization is not None:
            lines = Packing(self.quantization, inputs).lines
            return jax.ShapeDtypeStruct((ceil_div(outputs, PANEL), lines, PANEL), jnp.uint32)
        if self.takes_dense:
            outputs, inputs = round_up(outputs, PANEL), round_up(inputs, _DENSE_MULTIPLE)
        return super().packed_format(outputs, inputs)

    def pack(self, matrix: np.ndarray | CodedMatrix) -> np.ndarray:
        if isinstance(matrix, np.ndarray):
            return self.pack_dense(matrix)
        assert self.quantization is not None
        return Packing(self.quantization, matrix.codes.shape[1]).pack(matrix)

    def output_numbers(self, part_shape: tuple[int, ...], inputs: int) -> np.ndarray:
        if self.quantization is None:
            return super().output_numbers(part_shape, inputs)
        firsts = PANEL * np.arange(part_shape[0]).reshape(-1, 1, 1)
        return firsts + Packing(self.quantization, inputs).output_in_panel()

    def matmul(
        self, x: jax.Array, stack: jax.Array, first: jax.Array, counts: jax.Array, outputs: int
    ) -> jax.Array:
        rows, inputs = x.shape
        if not self.uses_kernel(rows):
            return super().matmul(x, stack, first, counts, outputs)
        # Mosaic GPU takes a while to import, and only this back end needs it.
        from jax_engine.pallas_kernels.matmul import gpu_kernel

        blocks = self.blocks(rows, outputs, inputs, len(counts))
        x = pad_axis(x, 1, stack.shape[2]) if blocks.packing is None else blocks.packing.pad(x)
        tiles = Tiles(None, first.reshape(1), None)
        places: slice | jax.Array = slice(rows)
        padded_rows = blocks.tiles * blocks.tile_rows
        if len(counts) > 1:
            tiles, places = _find_tiles(first, counts, rows, blocks)
            padded_rows = round_up(rows, _ROW_MULTIPLE) + blocks.tile_rows
        parts = jnp.stack(split(pad_axis(x, 0, padded_rows), self.dtype))
        partial_sums = gpu_kernel.matmul(blocks, parts, stack, tiles, self.interpret)
        # XLA fuses additions into whatever reads them, and would give a `sum` a launch of its own.
        return functools.reduce(operator.add, partial_sums)[places, :outputs]

    def uses_kernel(self, rows: int) -> bool:
        widens_in_registers = self.quantization is not None and rows <= self.most_kernel_rows
        return (self.takes_dense or widens_in_registers) and not self.in_xla

    def dequantized_bytes(self, rows: int, outputs: int, inputs: int) -> int:
        return 0 if self.uses_kernel(rows) else outputs * inputs * self.dtype.itemsize

    def blocks(self, rows: int, outputs: int, inputs: int, matrices: int) -> MatmulBlocks:
        packing = None if self.quantization is None else Packing(self.quantization, inputs)
        _, parts = tensor_core_operand(self.dtype)
        most_rows = self._most_tile_rows(packing)
        wanted = rows if matrices == 1 else ceil_div(rows, matrices) + _ROW_MULTIPLE
        tile_rows = min(most_rows, max(16, 1 << (wanted - 1).bit_length()))
        tiles = ceil_div(rows, tile_rows)
        busy_tiles = tiles  # If the rows go to few matrices.
        if matrices > 1:
            tiles = (rows + min(rows, matrices) * (tile_rows + _ROW_MULTIPLE - 2)) // tile_rows

        if packing is None:
            step_inputs = _DENSE_MULTIPLE if tile_rows <= 32 and parts == 1 else 64
            steps = round_up(inputs, _DENSE_MULTIPLE) // step_inputs
            stage_bytes = PANEL * step_inputs * self.dtype.itemsize
        else:
            step_inputs, steps = packing.step_inputs, packing.depth // packing.step_inputs
            stage_bytes = PANEL * packing.span * 4
        stage_bytes += 2 * parts * tile_rows * step_inputs
        panels = ceil_div(outputs, PANEL)
        splits = self.gpu.thread_blocks // (panels * busy_tiles)
        # Each split writes its sums, which must stay small beside the weights that it reads.
        splits = max(1, min(splits, _MOST_SPLITS, inputs // (32 * tile_rows)))
        stages = min(_MOST_STAGES, max(2, self.gpu.buffer_bytes // 2 // stage_bytes))
        return MatmulBlocks(
            gpu=self.gpu,
            dtype=self.dtype,
            packing=packing,
            tile_rows=tile_rows,
            tiles=tiles,
            panels=panels,
            step_inputs=step_inputs,
            steps=steps,
            splits=splits,
            stages=stages,
        )

    def _most_tile_rows(self, packing: Packing | None) -> int:
        """Larger tiles would not fit in the registers, where mma also holds its operands."""
        if self.dtype == jnp.float32:
            return 16
        if packing is None:
            return 128 if self.gpu.has_wgmma else 64
        return 64 if self.gpu.has_wgmma or packing.step_groups <= 2 else 32

    def _quantized_matmul(self, x: jax.Array, stack: jax.Array, index: jax.Array) -> jax.Array:
        assert self.quantization is not None
        packing = Packing(self.quantization, x.shape[1])
        weights = packing.dequantize(stack[index]).astype(self.dtype)
        return einsum("ri,oi->ro", packing.pad(x).astype(self.dtype), weights)


def _find_tiles(
    first: jax.Array,  # []
    counts: jax.Array,  # [matrices]
    rows: int,
    blocks: MatmulBlocks,
) -> tuple[Tiles, jax.Array]:
    """The tiles, and for each row [rows] its place among the tiles' rows."""
    size, numbers = blocks.tile_rows, jnp.arange(len(counts))

    # Sums under a mask take one launch, and a cumulative sum or a search takes several.
    def sum_before(values: jax.Array) -> jax.Array:
        return jnp.where(numbers[None] < numbers[:, None], values[None], 0).sum(axis=1)

    def look_up(values: jax.Array, starts: jax.Array, sizes: jax.Array, count: int) -> jax.Array:
        offsets = jnp.arange(count)[:, None] - starts[None]
        return jnp.where((offsets >= 0) & (offsets < sizes[None]), values[None], 0).sum(axis=1)

    starts = sum_before(counts)
    aligned = starts - starts % _ROW_MULTIPLE
    tiles = jnp.where(counts > 0, -((aligned - starts - counts) // size), 0)
    first_tiles = sum_before(tiles)
    shifts = first_tiles * size - aligned
    found = Tiles(
        count=tiles.sum().reshape(1),
        matrices=look_up(first + numbers, first_tiles, tiles, blocks.tiles),
        shifts=look_up(shifts, first_tiles, tiles, blocks.tiles),
    )
    return found, jnp.arange(rows) + look_up(shifts, starts, counts, rows)
