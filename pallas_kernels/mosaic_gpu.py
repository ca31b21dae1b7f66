"""The parts that the CUDA kernels share. They hide which copies and matmuls a card has."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu

from jax_engine.pallas_kernels.gpu_generations import ADA, Gpu

plgpu: Any = mosaic_gpu  # What it offers depends on JAX's version.
Ref: TypeAlias = Any
Copy: TypeAlias = tuple[Ref, Ref]  # From global to shared memory.
Carry = TypeVar("Carry")
# How a matmul's float32 sums lie in registers, for wgmma and for mma.
SUMS: Any = plgpu.Layout.WGMMA
_LOAD_INDEX = ((),) * ("idx" in inspect.signature(plgpu.load).parameters)  # Until JAX 0.12.


def launch(
    body: Callable[..., None],
    inputs: Any,
    outputs: Any,
    scratch: Any,
    *,
    grid: dict[str, int],
    name: str,
    interpret: Any,
) -> Any:
    """Calls `body(inputs, outputs, scratch)` in each thread block. All three are pytrees."""
    arrays, results, buffers = map(jax.tree.leaves, (inputs, outputs, scratch))

    def kernel(*refs: Ref) -> None:
        body(*jax.tree.unflatten(jax.tree.structure((inputs, outputs, scratch)), refs))

    call = plgpu.kernel(
        kernel,
        out_type=results,
        scratch_types=buffers,
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
        interpret=interpret,
        kernel_name=name,
    )
    return jax.tree.unflatten(jax.tree.structure(outputs), call(*arrays))


def swizzled(shape: tuple[int, ...], dtype: Any, swizzle: int) -> Any:
    """Shared memory in tiles of 8 rows by `swizzle` bytes, as the tensor cores read it."""
    tiling = plgpu.TilingTransform((8, swizzle // jnp.dtype(dtype).itemsize))
    return plgpu.SMEM(shape, dtype, transforms=(tiling, plgpu.SwizzleTransform(swizzle)))


def stage_buffer(
    gpu: Gpu, shape: tuple[int, ...], dtype: Any, swizzle: int, rows_in_copy: int
) -> Any:
    """The same, for a pipeline to copy to. cp.async deals a copy's tiles out to four warps."""
    row_bytes = shape[-1] * jnp.dtype(dtype).itemsize
    while not gpu.has_tma and rows_in_copy // 8 * row_bytes // swizzle % 4:
        swizzle //= 2
    return swizzled(shape, dtype, swizzle)


def stage_barriers(gpu: Gpu, stages: int, copies: int) -> Any:
    return plgpu.Barrier(num_arrivals=copies, num_barriers=stages) if gpu.has_tma else None


@dataclass(frozen=True)
class Pipeline:
    """A loop whose inputs are copied to shared memory several steps ahead of their use."""

    gpu: Gpu
    barriers: Ref | None  # From `stage_barriers`.
    stages: int
    steps: jax.Array  # []
    copies: Callable[[jax.Array, jax.Array], Sequence[Copy]]  # Takes the step and its stage.
    num_copies: int  # In each step.

    def start(self) -> None:
        pl.loop(0, jnp.minimum(self.steps, self.stages))(lambda step: self._fetch(step, step))

    def run(self, body: Callable[[jax.Array, jax.Array, Carry], Carry], carry: Carry) -> Carry:
        """`body` takes the step, its stage and the carry."""

        def run_step(step: jax.Array, carry: Carry) -> Carry:
            stage = jax.lax.rem(step, jnp.int32(self.stages))
            self._wait(step, stage)
            carry = body(step, stage, carry)
            commit(self.gpu)  # Every thread is done with the stage before it is filled again.
            ahead = step + self.stages
            pl.when(ahead < self.steps)(lambda: self._fetch(ahead, stage))
            return carry

        return jax.lax.fori_loop(0, self.steps, run_step, carry)

    def _fetch(self, step: jax.Array, stage: jax.Array) -> None:
        for source, target in self.copies(step, stage):
            if self.barriers is None:
                in_bounds = plgpu.OOBFillMode.PROMISE_IN_BOUNDS
                plgpu.copy_gmem_to_smem(source, target, oob_mode=in_bounds)
            else:
                plgpu.copy_gmem_to_smem(source, target, self.barriers.at[stage])

    def _wait(self, step: jax.Array, stage: jax.Array) -> None:
        if self.barriers is not None:
            plgpu.barrier_wait(self.barriers.at[stage])
            return
        # cp.async waits until at most so many copies are in flight. The last steps start no more.
        jax.lax.cond(
            step + self.stages <= self.steps,
            lambda: plgpu.wait_gmem_to_smem((self.stages - 1) * self.num_copies),
            lambda: plgpu.wait_gmem_to_smem(0),
        )


def commit(gpu: Gpu) -> None:
    """Orders the threads' use of shared memory before that of TMA and wgmma, if there are any."""
    if gpu.has_tma:
        plgpu.commit_smem()


def left_layout(gpu: Gpu) -> Any:
    """How a matmul's 16-bit left operand lies in registers."""
    return SUMS if gpu.has_wgmma else plgpu.Layout.MMA_LHS(jnp.bfloat16)


def multiply(
    gpu: Gpu,
    sums: jax.Array,  # [m, n] float32
    # Left operands [m, k], in shared memory or in registers, and right ones [k, n] in shared
    # memory. Each operand is a list of parts, as `split` gives. A generator may make them lazily.
    operands: Iterable[tuple[Sequence[Any], Sequence[Ref]]],
) -> jax.Array:
    """Adds every `left @ right` to `sums`, without the terms that float32 could not hold."""

    def terms() -> Iterable[tuple[Any, Ref]]:
        for lefts, rights in operands:
            pairs = [(i, j) for i in range(len(lefts)) for j in range(len(rights) - i)]
            yield from ((lefts[i], rights[j]) for i, j in sorted(pairs, key=sum, reverse=True))

    def with_wgmma(accumulator: Ref) -> None:
        for left, right in terms():
            plgpu.wgmma(accumulator, left, right)
            if isinstance(left, jax.Array):  # Its registers are taken until the matmul ends.
                plgpu.wgmma_wait(1)

    if gpu.has_wgmma:
        return pl.run_state(with_wgmma)(plgpu.WGMMAAccumulatorRef.init(sums))
    for left, right in terms():
        if not isinstance(left, jax.Array):
            left = load(left, left_layout(gpu))
        # Each warp holds all of the right operand, so a wide one is taken a little at a time.
        depth, width = right.shape
        size = depth if width <= 64 else 16
        for start in range(0, depth, size):
            own = right if size == depth else right.at[pl.ds(start, size)]
            operand = load(own, plgpu.Layout.MMA_RHS(right.dtype))
            sums = plgpu.mma(sums, left[:, start : start + size], operand)
    return sums


def load(ref: Ref, layout: Any, *, is_global: bool = False) -> jax.Array:
    return plgpu.load(ref, *_LOAD_INDEX, layout=layout, optimized=not is_global)


def transposed(ref: Ref) -> Ref:
    if hasattr(plgpu, "transpose_ref"):  # Until JAX 0.12.
        return plgpu.transpose_ref(ref, (1, 0))
    return ref.transpose((1, 0))


def filled(shape: tuple[int, ...], value: float, layout: Any = SUMS) -> jax.Array:
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)


def by_row(column: jax.Array, like: jax.Array, layout: Any = SUMS) -> jax.Array:
    return plgpu.layout_cast(jax.lax.broadcast_in_dim(column, like.shape, [0]), layout)


def div(value: jax.Array, divisor: int | jax.Array) -> jax.Array:
    """For values that are not negative, where `//` would add a correction."""
    return jax.lax.div(value, jnp.int32(divisor))


def fp8_values(gpu: Gpu, codes: jax.Array) -> jax.Array:
    """From E4M3's bits, as int8, to float32."""
    if gpu.capability >= ADA:
        return jax.lax.bitcast_convert_type(codes, jnp.float8_e4m3fn).astype(jnp.float32)
    # An older card has no instruction for it. As a float16, the same bits mean 1/256 of the value.
    bits = (codes.astype(jnp.int16) << 7) & ~0x4000
    values = 256 * jax.lax.bitcast_convert_type(bits, jnp.float16).astype(jnp.float32)
    return jnp.where(abs(values) > 448, jnp.nan, values)
