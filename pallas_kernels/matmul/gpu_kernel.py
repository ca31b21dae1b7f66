"""The Mosaic GPU kernel of quantized and grouped products. It reads a stack in place.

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
from jax_engine.pallas_kernels.matmul.gpu import GpuMatmul, MatmulBlocks, Tiles
from jax_engine.pallas_kernels.matmul.gpu_packing import PANEL
from jax_engine.pallas_kernels.matmul.quantization import TABLES, Quantization
from jax_engine.pallas_kernels.mosaic_gpu import Copy, Ref, div
from jax_engine.pallas_kernels.numerics import split

_as_float = functools.partial(jax.lax.bitcast_convert_type, new_dtype=jnp.float32)


class _Inputs(NamedTuple):
    x: Ref  # [parts, rows, depth]
    weights: Ref  # Dense [entries, outputs, depth], or blocks of codes [entries, panels, *, span]
    groups: Ref | None  # [entries, panels, lines, PANEL]: the memory of `weights` again
    tiles: Tiles


class _Shared(NamedTuple):
    x: Ref  # [stages, parts, tile_rows, step_inputs]
    weights: Ref  # [stages, PANEL, step_inputs or span]
    arrived: Ref | None  # [stages]


def matmul(
    settings: GpuMatmul,
    blocks: MatmulBlocks,
    x: jax.Array,  # [parts, rows, depth]
    stack: jax.Array,  # [entries, *packed]
    tiles: Tiles,
) -> jax.Array:  # [splits, tiles * tile_rows, panels * PANEL] float32
    packing, parts = blocks.packing, len(x)
    inputs = _Inputs(x, stack, None, tiles)
    width, x_swizzle = blocks.step_inputs, 128
    if packing is not None:
        codes = stack.reshape(*stack.shape[:2], -1, packing.span)
        inputs = inputs._replace(weights=codes, groups=stack)
        width, x_swizzle = packing.span, 2 * packing.span
    x_shape = blocks.stages, parts, blocks.tile_rows, blocks.step_inputs
    shared = _Shared(
        x=mosaic_gpu.stage_buffer(settings.gpu, x_shape, x.dtype, x_swizzle, blocks.tile_rows),
        weights=mosaic_gpu.swizzled(
            (blocks.stages, PANEL, width), stack.dtype, min(128, width * stack.dtype.itemsize)
        ),
        arrived=mosaic_gpu.stage_barriers(settings.gpu, blocks.stages, parts + 1),
    )
    items = blocks.splits * blocks.panels
    thread_blocks = min(blocks.tiles * items, settings.gpu.thread_blocks)

    def body(inputs: _Inputs, out: Ref, shared: _Shared) -> None:
        # The number of tiles is known only on the device, and an idle thread block is not free.
        total = items * (blocks.tiles if inputs.tiles.count is None else inputs.tiles.count[0])
        own = jax.lax.axis_index("block")

        @pl.loop(0, div(total - own + thread_blocks - 1, thread_blocks))
        def run_item(turn: jax.Array) -> None:
            _Item(settings, blocks, inputs, shared, own + turn * thread_blocks).run(out)

    shape = blocks.splits, blocks.tiles * blocks.tile_rows, blocks.panels * PANEL
    return mosaic_gpu.launch(
        body,
        inputs,
        jax.ShapeDtypeStruct(shape, jnp.float32),
        shared,
        grid={"block": thread_blocks},
        name="panel_matmul",
        interpret=settings.interpret,
    )


@dataclass
class _Item:
    settings: GpuMatmul
    blocks: MatmulBlocks
    inputs: _Inputs
    shared: _Shared
    number: jax.Array

    def __post_init__(self) -> None:
        blocks, tiles = self.blocks, self.inputs.tiles
        rest = div(self.number, blocks.panels)
        self.panel = self.number - rest * blocks.panels
        self.tile = div(rest, blocks.splits)
        self.split = rest - self.tile * blocks.splits
        self.first_step = div(self.split * blocks.steps, blocks.splits)
        self.last_step = div((self.split + 1) * blocks.steps, blocks.splits) - 1
        self.entry = tiles.entries[0 if tiles.count is None else self.tile]
        self.first_row = self.tile * blocks.tile_rows
        if tiles.shifts is not None:
            self.first_row -= tiles.shifts[self.tile]

    def run(self, out: Ref) -> None:
        blocks, gpu, parts = self.blocks, self.settings.gpu, self.inputs.x.shape[0]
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
            weights = inputs.weights.at[self.entry, pl.ds(self.panel * PANEL, PANEL), columns]
        else:
            weights = inputs.weights.at[self.entry, self.panel, pl.ds(step * PANEL, PANEL)]
        rows = pl.ds(self.first_row, blocks.tile_rows)
        return [
            (weights, self.shared.weights.at[stage]),
            *(
                (inputs.x.at[part, rows, columns], self.shared.x.at[stage, part])
                for part in range(inputs.x.shape[0])
            ),
        ]

    def _groups(self, step: jax.Array) -> list[jax.Array]:
        """The words of a step's groups, each [PANEL]."""
        packing, layout = self.blocks.packing, mosaic_gpu.left_layout(self.settings.gpu).reduce(1)
        if packing is None or self.inputs.groups is None:
            return []
        first = packing.code_lines + div(step * packing.step_inputs, packing.group_size)
        panel = self.inputs.groups.at[self.entry, self.panel]
        return [
            mosaic_gpu.load(panel.at[first + group], layout, is_global=True)
            for group in range(packing.step_groups)
        ]

    def _operands(
        self, stage: jax.Array, groups: list[jax.Array]
    ) -> Iterator[tuple[list[Any], list[Ref]]]:
        settings, packing, block = self.settings, self.blocks.packing, self.shared.weights.at[stage]
        layout = mosaic_gpu.left_layout(settings.gpu)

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
            group = groups[start // packing.group_size]
            weights = _dequantize(settings, packing.layout, words, field, group)
            yield split(weights, settings.dtype), x(start, packing.span)


def _dequantize(
    settings: GpuMatmul,
    layout: Quantization,
    words: jax.Array,  # [PANEL, span] uint32
    field: int,
    group: jax.Array,  # [PANEL] uint32
) -> jax.Array:  # [PANEL, span] float32
    by_row = functools.partial(
        mosaic_gpu.by_row, like=words, layout=mosaic_gpu.left_layout(settings.gpu)
    )
    mask, shift = (1 << layout.bits) - 1, field * layout.bits
    if layout.codes == "fp8":
        values = mosaic_gpu.fp8_values(settings.gpu, (words >> shift).astype(jnp.int8))
    elif table := TABLES.get(layout.codes):
        choices: list[Any] = [jnp.float32(value) for value in table]
        for bit in range(shift, shift + layout.bits):
            is_set = (words & jnp.uint32(1 << bit)) != 0
            pairs = zip(choices[::2], choices[1::2], strict=True)
            choices = [jnp.where(is_set, odd, even) for even, odd in pairs]
        [values] = choices
    else:
        # Converting an integer is slow. Under this exponent, a code is a float32 where it lies:
        # a power of two plus the code. The same power of two plus the zero is then subtracted.
        words, shift = words >> shift // 16 * 16, shift % 16
        exponent = (127 + 23 - shift) << 23
        zeros = group & mask if layout.zeros == "point" else jnp.full_like(group, (mask + 1) // 2)
        zeros = plgpu.layout_cast(zeros, mosaic_gpu.left_layout(settings.gpu).reduce(1))
        values = _as_float(words & mask << shift | exponent)
        values -= by_row(_as_float(zeros << shift | exponent))

    if layout.zeros == "offset":
        return values * by_row(_as_float(group >> 16 << 16)) + by_row(_as_float(group << 16))
    scales = group & ~jnp.uint32(mask) if layout.zeros == "point" else group
    return values * by_row(_as_float(scales))
