"""The memory plan, which sizes the KV pool from shapes alone, before anything is allocated."""

from dataclasses import dataclass, field

import jax

from jax_engine.device.backend import choose_sampler
from jax_engine.device.chips import GIB
from jax_engine.device.hardware import Hardware
from jax_engine.device.state import table_bytes
from jax_engine.device.temporaries import temporary_bytes
from jax_engine.display import Shown, html_table
from jax_engine.models_flax.decoder import Decoder
from jax_engine.models_flax.parts import Parts
from jax_engine.models_flax.pools import page_bytes_of
from jax_engine.options import EngineOptions
from jax_engine.scheduling.scheduler import Limits

_TITLE = "Memory on each device"


@dataclass(frozen=True, kw_only=True)
class MemoryPlan(Shown):
    """What the engine takes of each device."""

    weight_bytes: int  # Those that stay on the device.
    offloaded_bytes: int
    kv_pool_bytes: int
    step_bytes: int  # The sampler's tables, and the temporaries.
    temporary_bytes: int  # Of the largest program. An estimate.
    kv_pool_tokens: int
    full_length_requests: int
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
            ("sampler tables", self.step_bytes - self.temporary_bytes, ""),
            ("step temporaries", self.temporary_bytes, "an estimate"),
            ("held already", self.held_bytes, ""),
            ("headroom", self.headroom_bytes, ""),
            ("device", self.device_bytes, ""),
            ("offloaded weights", self.offloaded_bytes, "on the host"),
        ]
        return [(name, size(count), note) for name, count, note in rows]


def plan_memory(
    parts: Parts, model: Decoder, wanted: Limits, options: EngineOptions, hardware: Hardware
) -> tuple[MemoryPlan, str | None]:
    """The plan, and why it does not fit, if it does not.

    `wanted` has the pages for every sequence at full length, which is all that can be used.
    """
    page_bytes = page_bytes_of(parts)
    recipes = jax.tree.leaves(model)
    weights = sum(recipe.device_bytes for recipe in recipes if not recipe.on_host)
    offloaded = sum(recipe.device_bytes for recipe in recipes if recipe.on_host)
    is_cpu = hardware.platform == "cpu"
    sampler = choose_sampler(options, parts.spec.vocab_size, hardware.platform)
    temporaries = temporary_bytes(parts, model, wanted, sampler, hardware.platform)
    step = table_bytes(parts, wanted) + temporaries

    sharers = parts.devices // hardware.hosts if is_cpu else 1
    total, held = hardware.memory_bytes // sharers, hardware.held_bytes // sharers
    fixed = weights + step + (offloaded if is_cpu else 0)
    # An unset max_model_len can be lowered to what fits; one that is set must fit.
    least = wanted.pages_for(options.max_model_len or 2) * page_bytes
    if options.kv_cache_memory_bytes is None:
        budget = int(options.gpu_memory_utilization * total) - held
        limit = f"that gpu_memory_utilization={options.gpu_memory_utilization} leaves"
        pool = max(0, min(budget - fixed, wanted.num_pages * page_bytes))
        if is_cpu:  # Other programs need the host's memory too.
            pool = min(pool, max(GIB, (weights + offloaded) // 4, least))
    else:
        budget, limit, pool = total - held, "that are free", options.kv_cache_memory_bytes
    pages = pool // page_bytes
    tokens = pages * wanted.page_size
    plan = MemoryPlan(
        weight_bytes=weights,
        offloaded_bytes=offloaded,
        kv_pool_bytes=pages * page_bytes,
        step_bytes=step,
        temporary_bytes=temporaries,
        kv_pool_tokens=tokens,
        full_length_requests=pages and pages // min(pages, wanted.pages_for(wanted.max_model_len)),
        device_bytes=total,
        held_bytes=held,
        headroom_bytes=total - held - fixed - pages * page_bytes,
    )

    problem = None
    if fixed + plan.kv_pool_bytes > budget:
        asked = f"the weights ({size(fixed - step)})"
        asked += f", the KV pool ({size(plan.kv_pool_bytes)})" if pages else ""
        problem = f"{asked} and a step ({size(step)}) do not fit in the {size(budget)} {limit}"
    elif pool < least:
        problem = f"one sequence needs a KV pool of {size(least)}, and there is {size(pool)}"
    elif hardware.host_bytes is not None and offloaded > hardware.host_bytes:
        problem = (
            f"the offloaded weights ({size(offloaded)}) do not fit in the "
            f"{size(hardware.host_bytes)} that the host has for each device"
        )
    return plan, problem


def size(count: int) -> str:
    for unit, name in ((GIB, "GiB"), (2**20, "MiB"), (2**10, "KiB")):
        if abs(count) >= unit:
            return f"{count / unit:.2f} {name}"
    return f"{count} bytes"
