"""The speeds that bandwidth and arithmetic allow. No engine reaches them."""

import time
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jax_engine.config.engine_config import EngineConfig
from jax_engine.models_flax.params.specs import MatrixSpec
from jax_engine.pallas_kernels.matmul.interface import MatmulKernel
from jax_engine.tools.plan.targets import Target


@dataclass(frozen=True, kw_only=True)
class SpeedLimits:
    """Upper limits, in tokens a second. They leave out attention and the links between devices."""

    one_request: float  # Each token reads its weights once.
    any_batch: float  # Each token multiplies by its weights.
    bandwidth: float  # Of a device, in bytes a second.
    flops: float
    is_measured: bool  # Whether those two were measured here, or are the maker's.


def find_limits(config: EngineConfig, target: Target) -> SpeedLimits:
    if target.chip is not None:
        bandwidth, flops = target.chip.bandwidth, target.chip.flops
    else:  # CPU devices are parts of one processor.
        parts = config.topology.num_devices if target.hardware.platform == "cpu" else 1
        bandwidth, flops = (each / parts for each in _measure_device(config.context.matmul))
    # Each matrix that a token passes through, with the fractions of its stack that one token reads
    # and that a token of each replica multiplies by.
    replicas = config.topology.data
    used = [(param, 1.0, 1.0) for param in jax.tree.leaves(config.model.output_head)]
    for stack in config.model.stacks:
        moe, expert = stack.specs[0].moe, config.spec.names.expert.format(0)
        chosen = moe.top_k / moe.num_experts if moe else 1
        served = chosen * (replicas if config.context.expert_parallel else 1)
        for param in jax.tree.leaves(stack):
            used.append((param, chosen, served) if expert in param.names[0] else (param, 1, 1))
    used = [each for each in used if isinstance(each[0], MatrixSpec) and each[0].role == "model"]
    read = sum(part * each.device_bytes for each, part, _ in used)
    multiplied = sum(part * each.stack_size * each.outputs * each.inputs for each, _, part in used)
    return SpeedLimits(
        one_request=bandwidth / read,
        any_batch=replicas * flops / (2 * multiplied),
        bandwidth=bandwidth,
        flops=flops,
        is_measured=target.chip is None,
    )


def _measure_device(kernel: MatmulKernel) -> tuple[float, float]:
    """Bandwidth and FLOP/s, as the best that the engine's own matmul reaches in a second or so."""

    def seconds(rows: int, outputs: int, inputs: int) -> float:
        packed = kernel.packed_format(outputs, inputs)
        stack, x = jnp.zeros((1, *packed.shape), packed.dtype), jnp.ones((rows, inputs))
        matmul = jax.jit(kernel.matmul, static_argnums=4)
        times = []
        for _ in range(6):
            start = time.perf_counter()
            matmul(x, stack, np.int32(0), np.full(1, rows, np.int32), outputs).block_until_ready()
            times.append(time.perf_counter() - start)
        return min(times)

    outputs = 2**29 // (4096 * kernel.dtype.itemsize)  # More than a cache holds.
    return 2**29 / seconds(1, outputs, 4096), 2 * 512 * 4096 * 1024 / seconds(512, 4096, 1024)
