"""The speeds that bandwidth and arithmetic allow. No engine reaches them."""

import time
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jax_engine.device.sizing import Sizing
from jax_engine.models_flax.recipes import MatrixRecipe
from jax_engine.pallas_kernels.matmul.interface import MatmulKernel


@dataclass(frozen=True, kw_only=True)
class SpeedLimits:
    """Upper limits, in tokens a second. They leave out attention and the links between devices."""

    one_request: float  # Each token reads its weights once.
    any_batch: float  # Each token multiplies by its weights.
    bandwidth: float  # Of a device, in bytes a second.
    flops: float
    is_measured: bool  # Whether those two were measured here, or are the maker's.


def find_limits(
    sizing: Sizing, bandwidth: float, flops: float, *, is_measured: bool
) -> SpeedLimits:
    model, read, multiplied = sizing.model, 0.0, 0.0
    for block in (*model.stacks, model.output_head):
        layers = len(getattr(block, "numbers", [0]))
        experts = block.specs[0].shape.experts if hasattr(block, "specs") else None
        for recipe in jax.tree.leaves(block):
            if isinstance(recipe, MatrixRecipe):
                is_expert = experts is not None and recipe.entries > layers
                used = experts.chosen / experts.count if experts and is_expert else 1
                read += used * recipe.device_bytes
                multiplied += used * recipe.entries * recipe.outputs * recipe.inputs
    return SpeedLimits(
        one_request=bandwidth / read,
        any_batch=flops / (2 * multiplied),
        bandwidth=bandwidth,
        flops=flops,
        is_measured=is_measured,
    )


def measure_device(kernel: MatmulKernel) -> tuple[float, float]:
    """Bandwidth and FLOP/s, as the best that the engine's own product reaches in a second or so."""

    def seconds(rows: int, outputs: int, inputs: int) -> float:
        packed = kernel.packed_format(outputs, inputs)
        stack, x = jnp.zeros((1, *packed.shape), packed.dtype), jnp.ones((rows, inputs))
        product = jax.jit(kernel.matmul, static_argnums=4)
        times = []
        for _ in range(6):
            start = time.perf_counter()
            product(x, stack, np.int32(0), np.full(1, rows, np.int32), outputs).block_until_ready()
            times.append(time.perf_counter() - start)
        return min(times)

    outputs = 2**29 // (4096 * kernel.dtype.itemsize)  # More than a cache holds.
    return 2**29 / seconds(1, outputs, 4096), 2 * 512 * 4096 * 1024 / seconds(512, 4096, 1024)
