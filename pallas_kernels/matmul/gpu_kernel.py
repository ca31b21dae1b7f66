"""The Mosaic GPU kernel of quantized and grouped matmuls. It reads a stack in place.

The weights are the tensor cores' left operand, so that they can be widened in registers, and the
rows are the right one, so that a few of them fill an instruction. A thread block takes work items
in turn: one tile of rows, one panel of outputs, and one split of the inputs.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_engine.pallas_kernels import mosaic_gpu
from jax_engine.pallas_kernels.gpu_generations import Gpu
from jax_engine.pallas_kernels.matmul.gpu_packing import PANEL, MatmulBlocks, Tiles
from jax_engine.pallas_kernels.matmul.quantization import TABLES, Quantization
from jax_engine.pallas_kernels.matmul.small_floats import e2m1_values, scale_words, signed
from jax_engine.pallas_kernels.mosaic_gpu import Copy, Ref, div
from jax_engine.pallas_kernels.numerics import as_float, ceil_div, look_up, split


class _MatmulRefs(NamedTuple):
    """The kernel's inputs, in global memory."""

    x: Ref  # [parts, rows, depth]
    weights: Ref  # Dense [stack_size, outputs, depth], or codes [stack_size, panels, *, span]
    groups: Ref | None  # [stack_size, panels, lines, PANEL]: the memory of `weights` again
    tiles: Tiles


class _MatmulBuffers(NamedTuple):
    """A thread block's shared memory."""

    x: Ref  # [stages, parts, tile_rows, step_inputs]
    weights: Ref  # [stages, PANEL, step_inputs or span]
    arrived: Ref | None  # [stages]


def matmul(
    blocks: MatmulBlocks,
    x: jax.Array,  # [parts, rows, depth]
    stack: jax.Array,  # [stack_size, *packed]
    tiles: Tiles,
    interpret: Any,
) -> jax.Array:  # [splits, tiles * tile_rows, panels * PANEL] float32
    packing, parts = blocks.packing, len(x)
    inputs = _MatmulRefs(x, stack, None, tiles)
    width, x_swizzle = blocks.step_inputs, 128
    if packing is not None:
        codes = stack.reshape(*stack.shape[:2], -1, packing.span)
        inputs = inputs._replace(weights=codes, groups=stack)
        width, x_swizzle = packing.span, 2 * packing.span
    x_shape = blocks.stages, parts, blocks.tile_rows, blocks.step_inputs
    shared = _MatmulBuffers(
        x=mosaic_gpu.stage_buffer(blocks.gpu, x_shape, x.dtype, x_swizzle, blocks.tile_rows),
        weights=mosaic_gpu.swizzled(
            (blocks.stages, PANEL, width), stack.dtype, min(128, width * stack.dtype.itemsize)
        ),
        arrived=mosaic_gpu.stage_barriers(blocks.gpu, blocks.stages, parts + 1),
    )
    items = blocks.splits * blocks.panels
    thread_blocks = min(blocks.tiles * items, blocks.gpu.thread_blocks)

    def body(inputs: _MatmulRefs, out: Ref, shared: _MatmulBuffers) -> None:
        # The number of tiles is known only on the device, and an idle thread block is not free.
        total = items * (blocks.tiles if inputs.tiles.count is None else inputs.tiles.count[0])
        own = jax.lax.axis_index("block")

        @pl.loop(0, div(total - own + thread_blocks - 1, thread_blocks))
        def run_item(turn: jax.Array) -> None:
            _MatmulItem(blocks, inputs, shared, own + turn * thread_blocks).run(out)

    shape = blocks.splits, blocks.tiles * blocks.tile_rows, blocks.panels * PANEL
    out, grid = jax.ShapeDtypeStruct(shape, jnp.float32), {"block": thread_blocks}
    return mosaic_gpu.launch(
        body, inputs, out, shared, grid=grid, name="panel_matmul", interpret=interpret
    )


@dataclass
class _MatmulItem:
    """One work item of a thread block."""

    blocks: MatmulBlocks
    inputs: _MatmulRefs
    shared: _MatmulBuffers
    number: jax.Array

    def __post_init__(self) -> None:
        blocks, tiles = self.blocks, self.inputs.tiles
        rest = div(self.number, blocks.panels)
        self.panel = self.number - rest * blocks.panels
        self.tile = div(rest, blocks.splits)
        self.split = rest - self.tile * blocks.splits
        self.first_step = div(self.split * blocks.steps, blocks.splits)
        self.last_step = div((self.split + 1) * blocks.steps, blocks.splits) - 1
        self.matrix = tiles.matrices[0 if tiles.count is None else self.tile]
        self.first_row = self.tile * blocks.tile_rows
        if tiles.shifts is not None:
            self.first_row -= tiles.shifts[self.tile]

    def run(self, out: Ref) -> None:
        blocks, gpu, parts = self.blocks, self.blocks.gpu, self.inputs.x.shape[0]
        steps = self.last_step + 1 - self.first_step
        pipeline = mosaic_gpu.Pipeline(
            gpu, self.shared.arrived, blocks.stages, steps, self._copies, parts + 1
        )
        pipeline.start()
        zeros = functools.partial(mosaic_gpu.filled, (PANEL, blocks.tile_rows), 0)

        def add_step(step: jax.Array, stage: jax.Array, carry: Any) -> Any:
            sums, groups = carry
            # A step ahead, because they come straight from global memory.
            next_groups = self._groups(jnp.minimum(self.first_step + step + 1, self.last_step))
            operands = self._operands(stage, groups)
            if parts == 1:
                return mosaic_gpu.multiply(gpu, sums, operands), next_groups
            # The tensor cores round their sums toward zero, which a long float32 sum would show.
            return sums + mosaic_gpu.multiply(gpu, zeros(), operands), next_groups

        sums, _ = pipeline.run(add_step, (zeros(), self._groups(self.first_step)))
        rows = pl.ds(self.tile * blocks.tile_rows, blocks.tile_rows)
        target = mosaic_gpu.transposed(out.at[self.split, rows, pl.ds(self.panel * PANEL, PANEL)])
        target[...] = plgpu.layout_cast(sums, plgpu.Layout.WGMMA_TRANSPOSED)

    def _copies(self, step: jax.Array, stage: jax.Array) -> list[Copy]:
        inputs, blocks, step = self.inputs, self.blocks, self.first_step + step
        columns = pl.ds(step * blocks.step_inputs, blocks.step_inputs)
        if blocks.packing is None:
            weights = inputs.weights.at[self.matrix, pl.ds(self.panel * PANEL, PANEL), columns]
        else:
            weights = inputs.weights.at[self.matrix, self.panel, pl.ds(step * PANEL, PANEL)]
        rows = pl.ds(self.first_row, blocks.tile_rows)
        parts, shared = range(inputs.x.shape[0]), self.shared
        x = [(inputs.x.at[part, rows, columns], shared.x.at[stage, part]) for part in parts]
        return [(weights, shared.weights.at[stage]), *x]

    def _groups(self, step: jax.Array) -> list[jax.Array]:
        """The lines of a step's groups, each [PANEL]. With 8-bit scales, the factors come last."""
        packing, layout = self.blocks.packing, mosaic_gpu.left_layout(self.blocks.gpu).reduce(1)
        if packing is None or self.inputs.groups is None:
            return []
        per_line = 4 if packing.layout.has_factors else 1
        first = packing.code_lines + div(step * packing.step_inputs, packing.group_size * per_line)
        lines: list[Any] = [first + i for i in range(ceil_div(packing.step_groups, per_line))]
        lines += [packing.used_lines - 1] * packing.layout.has_factors
        panel = self.inputs.groups.at[self.matrix, self.panel]
        return [mosaic_gpu.load(panel.at[line], layout, is_global=True) for line in lines]

    def _operands(
        self, stage: jax.Array, groups: list[jax.Array]
    ) -> Iterator[tuple[list[Any], list[Ref]]]:
        gpu, packing, block = self.blocks.gpu, self.blocks.packing, self.shared.weights.at[stage]
        layout = mosaic_gpu.left_layout(gpu)

        def x(start: int, size: int) -> list[Ref]:
            parts = (self.shared.x.at[stage, part] for part in range(self.inputs.x.shape[0]))
            return [mosaic_gpu.transposed(each.at[:, pl.ds(start, size)]) for each in parts]

        if packing is None:
            for start in range(0, self.blocks.step_inputs, 64):
                lefts = [block.at[:, pl.ds(start, 64)]]
                if block.dtype == jnp.float32:
                    lefts = split(mosaic_gpu.load(lefts[0], layout), jnp.float32)
                yield lefts, x(start, 64)
            return
        words = mosaic_gpu.load(block, layout)
        for field in range(packing.layout.per_word):
            start = field * packing.span
            number, kind = start // packing.group_size, packing.layout.scales
            if packing.layout.has_factors:
                group = scale_words(kind, groups[number // 4], number % 4, groups[-1])
            else:
                group = groups[number]
            weights = _dequantize(gpu, packing.layout, words, field, group)
            yield split(weights, self.blocks.dtype), x(start, packing.span)


def _dequantize(
    gpu: Gpu,
    layout: Quantization,
    words: jax.Array,  # [PANEL, span] uint32
    field: int,
    group: jax.Array,  # [PANEL] uint32
) -> jax.Array:  # [PANEL, span] float32
    by_row = functools.partial(mosaic_gpu.by_row, like=words, layout=mosaic_gpu.left_layout(gpu))
    mask, shift = (1 << layout.bits) - 1, field * layout.bits
    if layout.codes == "fp8":
        values = mosaic_gpu.fp8_values(gpu, (words >> shift).astype(jnp.int8))
    elif layout.codes == "e2m1":
        values = e2m1_values(signed(words << 28 - shift))
    elif table := TABLES.get(layout.codes):
        choices = [jnp.float32(value) for value in table]
        values = look_up(choices, lambda bit: (words & jnp.uint32(1 << shift + bit)) != 0)
    else:
        # Converting an integer is slow. Under this exponent, a code is a float32 where it lies:
        # a power of two plus the code. The same power of two plus the zero is then subtracted.
        words, shift = words >> shift // 16 * 16, shift % 16
        exponent = (127 + 23 - shift) << 23
        zeros = group & mask if layout.zeros == "point" else jnp.full_like(group, (mask + 1) // 2)
        zeros = plgpu.layout_cast(zeros, mosaic_gpu.left_layout(gpu).reduce(1))
        values = as_float(words & mask << shift | exponent)
        values -= by_row(as_float(zeros << shift | exponent))

    if layout.zeros == "offset":
        return values * by_row(as_float(group >> 16 << 16)) + by_row(as_float(group << 16))
    scales = group & ~jnp.uint32(mask) if layout.zeros == "point" else group
    return values * by_row(as_float(scales))
