"""Settles everything about an engine that needs no weights: kernels, sizes and programs."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import jax

from jax_engine.device import backend
from jax_engine.device.batch import BatchFormat
from jax_engine.device.memory import MemoryPlan, plan_memory
from jax_engine.device.programs import Programs
from jax_engine.device.state import abstract_state
from jax_engine.device.step import StepFunctions
from jax_engine.errors import InvalidInputError, OutOfMemoryError
from jax_engine.models_flax.decoder import Decoder
from jax_engine.models_flax.parts import Layouts, Parts
from jax_engine.models_flax.spec import ModelSpec
from jax_engine.options import EngineOptions
from jax_engine.pallas_kernels.attention import tpu
from jax_engine.pallas_kernels.numerics import ceil_div
from jax_engine.scheduling.scheduler import Limits

# The page table is sent with every step, so the default page size keeps it below this.
_PAGE_TABLE_BYTES = 512 * 2**10


@dataclass(frozen=True)
class Blueprint:
    parts: Parts
    limits: Limits
    memory: MemoryPlan
    programs: Programs


def draw_up(
    spec: ModelSpec, layouts: Layouts, options: EngineOptions, devices: Sequence[jax.Device]
) -> Blueprint:
    mesh = backend.make_mesh(devices, options.tensor_parallel_size)
    platform = devices[0].platform
    defaults = backend.defaults_for(platform)
    wanted = _wanted_limits(spec, options, defaults)
    dtype = backend.choose_dtype(options.dtype, spec, platform)
    parts = Parts(
        spec=spec,
        devices=mesh.size,
        matmul=backend.choose_matmul(dtype, platform),
        attention=backend.choose_attention(
            options.attention_backend, dtype, wanted.page_size, platform
        ),
        layouts=layouts,
    )
    model = Decoder(parts)

    memory = plan_memory(parts, model, wanted, options, mesh.devices.flat[0])
    limits = dataclasses.replace(
        wanted,
        max_model_len=min(wanted.max_model_len, memory.kv_pool_tokens),
        num_pages=memory.kv_pool_tokens // wanted.page_size,
    )
    if parts.attention.name == "tpu":
        _check_page_table_fits(limits)

    sampler = backend.choose_sampler(options, spec.vocab_size, platform)
    programs = Programs(
        functions=StepFunctions(
            format=BatchFormat(limits), sampler=sampler, debug_nans=options.debug_nans
        ),
        mesh=mesh,
        model=model,
        state=abstract_state(parts, limits, mesh),
        token_buckets=backend.choose_buckets(parts.matmul, platform, limits.max_tokens),
        row_buckets=backend.choose_buckets(parts.matmul, platform, limits.max_seqs),
    )
    return Blueprint(parts, limits, memory, programs)


def _wanted_limits(spec: ModelSpec, options: EngineOptions, defaults: backend.Defaults) -> Limits:
    length = options.max_model_len or spec.max_positions
    if length > spec.max_positions:
        raise InvalidInputError(
            f"max_model_len is {length}, but the model's max_position_embeddings is "
            f"{spec.max_positions}; hf_overrides can raise that"
        )
    seqs = options.max_num_seqs or defaults.max_seqs
    tokens = options.max_num_batched_tokens or max(defaults.max_tokens, seqs)
    seqs = min(seqs, tokens)
    page_size = options.block_size or _page_size(defaults.min_page_size, seqs, length)
    return Limits(
        max_seqs=seqs,
        max_tokens=tokens,
        max_model_len=length,
        page_size=page_size,
        num_pages=seqs * ceil_div(length, page_size),
        rope_switch=spec.rope_switch,
    )


def _page_size(smallest: int, seqs: int, length: int) -> int:
    size = smallest
    while size < length and 4 * seqs * ceil_div(length, size) > _PAGE_TABLE_BYTES:
        size *= 2
    return size


def _check_page_table_fits(limits: Limits) -> None:
    size = 4 * limits.max_seqs * limits.pages_for(limits.max_model_len)
    if size > tpu.MAX_PAGE_TABLE_BYTES:
        better = _page_size(limits.page_size, limits.max_seqs, limits.max_model_len)
        raise OutOfMemoryError(
            f"the page table takes {size} bytes, and a TPU's scalar memory has room for "
            f"{tpu.MAX_PAGE_TABLE_BYTES}: raise block_size to {better}, or lower max_num_seqs or "
            "max_model_len"
        )
