"""The memory plan, which sizes the KV pool from shapes alone, before anything is allocated."""

from dataclasses import dataclass, field

import jax

from jax_engine.kv_cache.config import KVCacheConfig
from jax_engine.models_flax.context import BuildContext
from jax_engine.models_flax.decoder import Decoder
from jax_engine.models_flax.temporaries import dequantized_bytes
from jax_engine.options import EngineOptions
from jax_engine.pallas_kernels.numerics import round_up
from jax_engine.platforms.chips import GIB
from jax_engine.platforms.hardware import Hardware
from jax_engine.platforms.platform import Platform, get_platform
from jax_engine.programs.base import Program
from jax_engine.programs.steps import ProgramSet
from jax_engine.utils.display import Shown, html_table

_SMALL_ARRAYS = 4 * 2**20
_TITLE = "Memory on each device"


@dataclass(frozen=True, kw_only=True)
class MemoryPlan(Shown):
    """What the engine takes of each device."""

    weight_bytes: int  # Those that stay on the device.
    offloaded_bytes: int
    kv_pool_bytes: int
    step_bytes: int  # The sampler's tables, and the temporaries.
    temporary_bytes: int  # Of the largest program. An estimate.
    kv_pool_tokens: int  # In full-length requests, of which sliding layers keep only a part.
    full_length_requests: int
    recurrent_states: int = 0  # One for each running sequence. The prefix cache keeps the others.
    recurrent_state_bytes: int = 0  # Of all those. They are a part of the KV pool.
    kv_offloaded_bytes: int = 0  # The device's share of the prefix cache's host tier.
    drafter_bytes: int = 0  # A part of the weights. Its keys and values are in the KV pool.
    tower_bytes: int = 0  # Of a vision tower, likewise. Its encoder cache is among the tables.
    adapter_bytes: int = 0  # Of the LoRA slots, which are a part of the weights too.
    device_bytes: int = field(compare=False)
    held_bytes: int = field(compare=False)  # Before the engine started.
    headroom_bytes: int = field(compare=False)  # What nothing takes.

    @property
    def total_bytes(self) -> int:
        return self.weight_bytes + self.kv_pool_bytes + self.step_bytes

    def __str__(self) -> str:
        lines = (
            f"  {name:<18}{amount:>12}  {note}".rstrip() for name, amount, note in self._rows()
        )
        return "\n".join([_TITLE, *lines])

    def _repr_html_(self) -> str:
        return html_table([_TITLE, "", ""], self._rows())

    def _rows(self) -> list[tuple[str, str, str]]:
        capacity = (
            f"{self.kv_pool_tokens:,} tokens, {self.full_length_requests:,} full-length requests"
        )
        rows = [
            ("weights", self.weight_bytes, ""),
            ("KV pool", self.kv_pool_bytes, capacity),
            (
                "sampler tables",
                self.step_bytes - self.temporary_bytes,
                "with images' embeddings" * bool(self.tower_bytes),
            ),
            ("step temporaries", self.temporary_bytes, "an estimate"),
            ("held already", self.held_bytes, ""),
            ("headroom", self.headroom_bytes, ""),
            ("device", self.device_bytes, ""),
            ("offloaded weights", self.offloaded_bytes, "on the host"),
        ]
        if self.kv_offloaded_bytes:
            rows.append(("offloaded KV", self.kv_offloaded_bytes, "on the host"))
        if self.recurrent_states:
            states = f"in the KV pool: {self.recurrent_states:,}, running and saved"
            rows.insert(2, ("recurrent states", self.recurrent_state_bytes, states))
        for name, count in {
            "LoRA slots": self.adapter_bytes,
            "drafter": self.drafter_bytes,
            "vision tower": self.tower_bytes,
        }.items():
            if count:
                rows.insert(1, (name, count, "in the weights"))
        return [(name, size(count), note) for name, count, note in rows]


def plan_memory(
    model: Decoder,
    context: BuildContext,
    programs: ProgramSet,
    largest: KVCacheConfig,
    options: EngineOptions,
    hardware: Hardware,
) -> tuple[MemoryPlan, KVCacheConfig, str | None]:
    """The plan, the cache that it has room for, and why it does not fit, if it does not."""
    params, platform = jax.tree.leaves(model), get_platform(hardware.platform)
    weights = sum(param.device_bytes for param in params if not param.on_host)
    offloaded = sum(param.device_bytes for param in params if param.on_host)
    temporaries = _temporary_bytes(model, context, programs, platform)
    host_tier = int((options.kv_offloading_size or 0) * GIB) // context.tp_size
    if options.kv_offloading_size:  # Pages on their way out, and on their way in.
        temporaries += 2 * largest.bytes_of(largest.swap_pages)
    step, is_cpu = _table_bytes(programs) + temporaries, platform.is_cpu

    sharers = context.dp_size * context.tp_size // hardware.hosts if is_cpu else 1
    total, held = hardware.memory_bytes // sharers, hardware.held_bytes // sharers
    fixed = weights + step + (offloaded + host_tier if is_cpu else 0)
    # An unset max_model_len can be lowered to what fits; one that is set must fit.
    least = largest.bytes_for(options.max_model_len or 2)
    if options.kv_cache_memory_bytes is None:
        budget = int(options.gpu_memory_utilization * total) - held
        limit = f"that gpu_memory_utilization={options.gpu_memory_utilization} leaves"
        pool = max(0, min(budget - fixed, largest.num_bytes))
        if is_cpu:  # Other programs need the host's memory too.
            pool = min(pool, max(GIB, (weights + offloaded) // 4, least))
    else:
        budget, limit, pool = total - held, "that are free", options.kv_cache_memory_bytes
    cache = largest.resized(pool, options.max_model_len or 2)
    if options.kv_offloading_size:
        cache = cache.with_host_tier(host_tier)
    states = cache.num_pages[-1] * cache.has_states
    plan = MemoryPlan(
        weight_bytes=weights,
        offloaded_bytes=offloaded,
        kv_pool_bytes=cache.num_bytes,
        step_bytes=step,
        temporary_bytes=temporaries,
        kv_pool_tokens=cache.num_tokens,
        full_length_requests=int(cache.full_length_requests),
        recurrent_states=states,
        recurrent_state_bytes=states * cache.page_bytes[-1],
        kv_offloaded_bytes=cache.bytes_of(cache.host_pages) if cache.host_pages else 0,
        drafter_bytes=sum(param.device_bytes for param in params if param.role == "drafter"),
        tower_bytes=sum(param.device_bytes for param in params if param.role == "tower"),
        adapter_bytes=sum(param.device_bytes for param in params if param.role == "adapter"),
        device_bytes=total,
        held_bytes=held,
        headroom_bytes=total - held - fixed - cache.num_bytes,
    )

    problem = None
    if fixed + plan.kv_pool_bytes > budget:
        asked = f"the weights{' and kv_offloading_size' * (is_cpu and host_tier > 0)}"
        asked += f" ({size(fixed - step)})"
        asked += f", the KV pool ({size(plan.kv_pool_bytes)})" if plan.kv_pool_bytes else ""
        problem = f"{asked} and a step ({size(step)}) do not fit in the {size(budget)} {limit}"
    elif pool < least:
        problem = f"one sequence needs a KV pool of {size(least)}, and there is {size(pool)}"
    elif hardware.host_bytes is not None and offloaded + host_tier > hardware.host_bytes:
        problem = (
            f"the offloaded weights{' and kv_offloading_size' * (host_tier > 0)} "
            f"({size(offloaded + host_tier)}) do not fit in the {size(hardware.host_bytes)} that "
            "the host has for each device"
        )
    elif options.kv_offloading_size and host_tier < cache.num_bytes:
        problem = (
            f"kv_offloading_size must be more than a replica's KV pool "
            f"({size(cache.num_bytes * context.tp_size)}), of which the host tier has a copy"
        )
    return plan, cache, problem


def _temporary_bytes(
    model: Decoder, context: BuildContext, programs: ProgramSet, platform: Platform
) -> int:
    def of(program: Program) -> float:
        own = program.temporary_bytes(model, context, platform)
        head = None if program is programs.forward else program.weights(model)
        return own + dequantized_bytes(head, program.buckets[-1])

    return int(max(map(of, programs.by_name.values()))) + _SMALL_ARRAYS


def _table_bytes(programs: ProgramSet) -> int:
    """Of the state beside the KV cache, and of the inputs. A TPU pads each to tiles of 8 by 128."""
    own = (each for each in programs.by_name.values() if not each.result_axes)  # Not the swaps.
    inputs = [program.inputs(program.buckets[-1]) for program in own]
    tables = (each for each in jax.tree.leaves((programs.state(), inputs)) if each.ndim > 1)
    return sum(
        each.dtype.itemsize
        * round_up(each.size // each.shape[-1], 8)
        * round_up(each.shape[-1], 128)
        for each in tables
    )


def size(count: int) -> str:
    for unit, name in ((GIB, "GiB"), (2**20, "MiB"), (2**10, "KiB")):
        if abs(count) >= unit:
            return f"{count / unit:.2f} {name}"
    return f"{count} bytes"
