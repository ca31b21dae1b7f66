"""Quantized and grouped matmuls for TPU. A dense matmul of one matrix is left to XLA."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jax_engine.pallas_kernels.matmul import tpu_kernel
from jax_engine.pallas_kernels.matmul.interface import MatmulKernel
from jax_engine.pallas_kernels.matmul.tpu_kernel import Chunks
from jax_engine.pallas_kernels.matmul.xla import XlaMatmul
from jax_engine.pallas_kernels.numerics import ceil_div, pad_axis, round_up
from jax_engine.pallas_kernels.overlaps import find_overlaps
from jax_engine.pallas_kernels.tpu_generations import (
    LANES,
    SMALLEST,
    SUBLANES,
    TpuGeneration,
    interpreter,
)

_ROW_MULTIPLE = 16
_MOST_PANELS = 8


@dataclass(frozen=True, kw_only=True)
class TpuMatmul(MatmulKernel):
    """A Pallas TPU matmul. Weights lie in panels of 128 outputs, so a block is contiguous."""

    generation: TpuGeneration = SMALLEST
    interpret: bool = False
    is_for_experts: bool = False
    in_xla: bool = False
    tile_rows: int = 512  # Each tile of rows unpacks the weights again.

    @property
    def name(self) -> str:
        return "tpu_interpret" if self.interpret else "tpu"

    def for_experts(self) -> Self:
        return dataclasses.replace(self, is_for_experts=True)

    def portable(self) -> Self:
        return dataclasses.replace(self, in_xla=True)

    def packed_format(self, outputs: int, inputs: int) -> jax.ShapeDtypeStruct:
        if self._is_plain:
            return self._xla.packed_format(outputs, inputs)
        lines, dtype = round_up(inputs, _ROW_MULTIPLE), self.dtype
        if self.quantization is not None:
            chunks = Chunks.of(self.quantization, inputs)
            # Given a part of a tile, a TPU stores the array transposed, and copies it back.
            lines = round_up(chunks.lines + self.quantization.group_lines(chunks.groups), SUBLANES)
            dtype = np.dtype("uint32")
        return jax.ShapeDtypeStruct((ceil_div(outputs, LANES), lines, LANES), dtype)

    def matmul(
        self, x: jax.Array, stack: jax.Array, first: jax.Array, counts: jax.Array, outputs: int
    ) -> jax.Array:
        if self._is_plain or self.in_xla:
            return self._xla.matmul(x, stack, first, counts, outputs)
        rows, layout = len(x), self.quantization
        chunks = None if layout is None else Chunks.of(layout, x.shape[1])
        x = x.astype(self.dtype)
        x = pad_axis(x, 1, stack.shape[2]) if chunks is None else chunks.reorder(x)
        tile, panels = self._block_shape(x, stack, len(counts))
        x = pad_axis(x, 0, round_up(rows, tile))
        ends = jnp.cumsum(counts)
        most = len(x) // tile + len(counts) - 1
        count, matrices, tiles = find_overlaps(ends - counts, ends, tile, most)
        visits = tpu_kernel.Visits(first.reshape(1), matrices, tiles, ends - counts, ends)

        def weights_at(block: Any, visit: Any, visits: tpu_kernel.Visits) -> tuple[Any, ...]:
            return visits.first[0] + visits.matrices[visit], block, 0, 0

        blocks = ceil_div(stack.shape[1], panels)
        out = pl.pallas_call(
            functools.partial(tpu_kernel.kernel, chunks=chunks),
            out_shape=jax.ShapeDtypeStruct((len(x), stack.shape[1] * LANES), jnp.float32),
            grid_spec=pltpu.PrefetchScalarGridSpec(
                num_scalar_prefetch=1,
                grid=(blocks, jnp.maximum(count, 1)),
                in_specs=[
                    pl.BlockSpec((tile, x.shape[1]), lambda _, i, visits: (visits.tiles[i], 0)),
                    pl.BlockSpec((None, panels, *stack.shape[2:]), weights_at),
                ],
                out_specs=pl.BlockSpec(
                    (tile, panels * LANES), lambda block, i, visits: (visits.tiles[i], block)
                ),
                scratch_shapes=[pltpu.VMEM((tile, panels * LANES), jnp.float32)],
            ),
            compiler_params=self.generation.compiler_params("parallel", "arbitrary"),
            interpret=interpreter(self.interpret),
            name="panel_matmul",
        )(visits, x, stack)
        return jnp.where(jnp.arange(rows)[:, None] < ends[-1], out[:rows, :outputs], 0)

    def take_rows(self, stack: jax.Array, ids: jax.Array, inputs: int) -> jax.Array:
        return self._xla.take_rows(stack, ids, inputs)

    @property
    def _is_plain(self) -> bool:
        return self.quantization is None and not self.is_for_experts

    @property
    def _xla(self) -> XlaMatmul:
        return XlaMatmul(dtype=self.dtype, quantization=self.quantization)

    def _block_shape(self, x: jax.Array, stack: jax.Array, matrices: int) -> tuple[int, int]:
        """Rows and panels. The two buffers of each get at most half of the chip's budget."""
        half = self.generation.block_bytes // 2
        # A tile is multiplied whole for each matrix that has a row in it.
        wanted = min(self.tile_rows, len(x), max(64, 2 * len(x) // matrices))
        fitting = half // (2 * x.shape[1] * x.dtype.itemsize)
        tile = _ROW_MULTIPLE
        while tile < wanted and 2 * tile <= fitting:
            tile *= 2
        panel_bytes = LANES * (2 * stack.shape[2] * stack.dtype.itemsize + 16 * tile)
        most = max(1, min(_MOST_PANELS, half // panel_bytes))
        return tile, ceil_div(stack.shape[1], ceil_div(stack.shape[1], most))
