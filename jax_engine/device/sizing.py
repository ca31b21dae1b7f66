"""Settles an engine's kernels and sizes. It needs neither weights nor devices."""

import dataclasses
import itertools
from dataclasses import dataclass

import jax

from jax_engine.device import backend
from jax_engine.device.chips import GIB
from jax_engine.device.hardware import Hardware
from jax_engine.device.memory import MemoryPlan, plan_memory
from jax_engine.errors import InvalidInputError
from jax_engine.models_flax.decoder import Decoder
from jax_engine.models_flax.parts import Layouts, Parts
from jax_engine.models_flax.pools import page_bytes_of
from jax_engine.models_flax.spec import ModelSpec
from jax_engine.options import EngineOptions
from jax_engine.pallas_kernels.numerics import ceil_div
from jax_engine.scheduling.scheduler import Limits

# The page table is sent with every step, so the default page size keeps it below this.
_PAGE_TABLE_BYTES = 512 * 2**10


@dataclass(frozen=True)
class Sizing:
    parts: Parts
    model: Decoder  # Of recipes.
    limits: Limits
    memory: MemoryPlan
    problem: str | None  # Why it does not fit.

    @property
    def page_bytes(self) -> int:
        return page_bytes_of(self.parts)


def size_up(
    spec: ModelSpec, layouts: Layouts, options: EngineOptions, hardware: Hardware
) -> Sizing:
    platform = hardware.platform
    if options.enable_expert_parallel:
        _check_experts(spec, options.tensor_parallel_size)
    wanted = _wanted_limits(spec, options, backend.defaults_for(platform))
    dtype = backend.choose_dtype(options.dtype, spec, platform)
    largest_head = max(layer.shape.head_dim for layer in spec.layers)
    parts = Parts(
        spec=spec,
        devices=options.tensor_parallel_size,
        matmul=backend.choose_matmul(options, dtype, hardware),
        attention=backend.choose_attention(
            options, dtype, wanted.page_size, largest_head, hardware
        ),
        layouts=layouts,
        whole_experts=options.enable_expert_parallel,
        reduce_dtype=backend.choose_reduce_dtype(dtype, platform, options.tensor_parallel_size),
        nests_loops=platform != "gpu",
    )
    model = Decoder(parts)
    if options.cpu_offload_gb:
        # Whole layers go, in order, until the amount is reached.
        before = itertools.accumulate(layer_bytes(model)[:-1], initial=0)
        count = sum(total < options.cpu_offload_gb * GIB for total in before)
        parts = dataclasses.replace(parts, offloaded_layers=count)
        model = Decoder(parts)

    memory, problem = plan_memory(parts, model, wanted, options, hardware)
    limits = dataclasses.replace(
        wanted,
        max_model_len=min(wanted.max_model_len, memory.kv_pool_tokens),
        num_pages=memory.kv_pool_tokens // wanted.page_size,
    )
    if parts.attention.name == "tpu" and problem is None:
        from jax_engine.device import pallas_choices

        problem = pallas_choices.tpu_page_table_problem(limits)
    return Sizing(parts, model, limits, memory, problem)


def layer_bytes(model: Decoder) -> list[int]:
    """What each layer's weights take of a device."""
    sizes: dict[int, int] = {}
    for stack in model.stacks:
        total = sum(recipe.device_bytes for recipe in jax.tree.leaves(stack))
        sizes |= dict.fromkeys(stack.numbers, total // len(stack.numbers))
    return [sizes[number] for number in sorted(sizes)]


def _check_experts(spec: ModelSpec, devices: int) -> None:
    counts = {layer.shape.experts.count for layer in spec.layers if layer.shape.experts}
    if not counts:
        raise InvalidInputError("enable_expert_parallel needs a mixture of experts")
    if uneven := [count for count in counts if count % devices]:
        raise InvalidInputError(
            f"enable_expert_parallel cannot deal {uneven[0]} experts evenly to {devices} devices"
        )


def _wanted_limits(spec: ModelSpec, options: EngineOptions, defaults: backend.Defaults) -> Limits:
    length = options.max_model_len or spec.usual_length
    if length > spec.max_positions:
        raise InvalidInputError(
            f"max_model_len is {length}, but the model's max_position_embeddings is "
            f"{spec.max_positions}; hf_overrides can raise that"
        )
    seqs = options.max_num_seqs or defaults.max_seqs
    tokens = options.max_num_batched_tokens or max(defaults.max_tokens, seqs)
    if not spec.is_causal and tokens < length:
        if options.max_num_batched_tokens is not None:
            raise InvalidInputError(
                f"an encoder takes each text in one step, so max_num_batched_tokens ({tokens}) "
                f"must be at least max_model_len ({length})"
            )
        tokens = length
    seqs = min(seqs, tokens)
    page_size = options.block_size or _page_size(defaults.min_page_size, seqs, length)
    pages = seqs * ceil_div(length, page_size)
    if not spec.is_causal:  # It needs pages only for the two steps in flight.
        pages = min(pages, seqs + 2 * ceil_div(tokens, page_size))
    return Limits(
        max_seqs=seqs,
        max_tokens=tokens,
        max_model_len=length,
        page_size=page_size,
        num_pages=pages,
        rope_switch=spec.rope_switch,
        whole_prompts=not spec.is_causal,
    )


def _page_size(smallest: int, seqs: int, length: int) -> int:
    size = smallest
    while size < length and 4 * seqs * ceil_div(length, size) > _PAGE_TABLE_BYTES:
        size *= 2
    return size
