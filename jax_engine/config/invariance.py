"""What `batch_invariant` changes, so that no sum's order depends on the rest of a step."""

from dataclasses import replace

from jax_engine.errors import InvalidInputError
from jax_engine.models_flax.spec import ModelSpec
from jax_engine.options import EngineOptions
from jax_engine.pallas_kernels.attention.cpu import CpuAttention
from jax_engine.pallas_kernels.attention.interface import AttentionKernel
from jax_engine.pallas_kernels.attention.xla import XlaAttention
from jax_engine.pallas_kernels.matmul.cpu import CpuMatmul
from jax_engine.pallas_kernels.matmul.interface import MatmulKernel
from jax_engine.platforms.platform import Platform

# XLA sums a lone row in another order than a row among others.
MIN_ROWS = 8


def check_suits(spec: ModelSpec, options: EngineOptions, *, has_states: bool) -> None:
    obstacles = {
        "a pooling model": spec.pooler is not None,
        "recurrent layers, whose sums follow the chunks": has_states,
        "LongRoPE, which follows a sequence's length": any(rope.switch for rope in spec.ropes),
        "images": spec.vision is not None,
        "enable_expert_parallel across replicas": options.enable_expert_parallel
        and options.data_parallel_size > 1,
    }
    if found := [name for name, is_present in obstacles.items() if is_present]:
        raise InvalidInputError(f"batch_invariant is not supported with {found[0]}")


def platform_like(platform: Platform) -> Platform:
    if not platform.is_cpu:  # Every step is padded to the largest, which should be cheap.
        return replace(platform, max_num_batched_tokens=256)
    # XLA hands only its larger sums to this library, which adds in another order.
    options = {**platform.compiler_options, "xla_cpu_experimental_ynn_fusion_type": ""}
    return replace(platform, compiler_options=options)


def attention_like(kernel: AttentionKernel, asked: str) -> AttentionKernel:
    """The tuned kernels of accelerators treat decodes and prompts differently."""
    if isinstance(kernel, CpuAttention):
        return kernel
    if asked not in ("auto", "xla"):
        raise InvalidInputError(
            f"batch_invariant is not supported with attention_backend={asked!r}"
        )
    return XlaAttention(**kernel.settings, has_one_tile_size=True)


def buckets_among(buckets: tuple[int, ...], matmul: MatmulKernel) -> tuple[int, ...]:
    """Only the CPU's products are the same for any number of rows."""
    own = buckets[:-1] if isinstance(matmul, CpuMatmul) else ()
    return (*(size for size in own if size >= MIN_ROWS), buckets[-1])
