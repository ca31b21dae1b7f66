"""Sizes the KV pool from shapes alone, before anything is allocated."""

import os
from dataclasses import dataclass
from pathlib import Path

import jax

from jax_engine.device.programs import SCORE_ROWS
from jax_engine.errors import OutOfMemoryError
from jax_engine.models_flax.decoder import Decoder
from jax_engine.models_flax.parts import Parts
from jax_engine.models_flax.pools import find_pools
from jax_engine.options import EngineOptions
from jax_engine.scheduling.scheduler import Limits

_GIB = 2**30


@dataclass(frozen=True, kw_only=True)
class MemoryPlan:
    """What the engine takes of each device."""

    weight_bytes: int
    kv_pool_bytes: int
    step_bytes: int  # An estimate: the sampler's tables, and the temporaries of the largest step.
    kv_pool_tokens: int

    def __str__(self) -> str:
        tokens = f"{self.kv_pool_tokens:,} tokens"
        return "\n".join(
            [
                "Memory on each device",
                f"  weights          {_size(self.weight_bytes):>12}",
                f"  KV pool          {_size(self.kv_pool_bytes):>12}  {tokens}",
                f"  step (estimate)  {_size(self.step_bytes):>12}",
            ]
        )


def plan_memory(
    parts: Parts, model: Decoder, wanted: Limits, options: EngineOptions, device: jax.Device
) -> MemoryPlan:
    """`wanted` has the pages for every sequence at full length, which is all that can be used."""
    page_bytes = sum(pool.page_bytes for pool in find_pools(parts))
    weights = sum(recipe.device_bytes for recipe in jax.tree.leaves(model))
    step = _estimate_step_bytes(parts, wanted)
    # An unset max_model_len can be lowered to what fits; one that is set must fit.
    least = wanted.pages_for(options.max_model_len or 2) * page_bytes

    if options.kv_cache_memory_bytes is not None:
        pool, cure = options.kv_cache_memory_bytes, f"raise kv_cache_memory_bytes to {least}"
    else:
        budget = _budget(device, options)
        if budget < weights + step:
            raise OutOfMemoryError(
                f"the weights ({_size(weights)}) and a step ({_size(step)}) do not fit in the "
                f"{_size(budget)} that gpu_memory_utilization={options.gpu_memory_utilization} "
                f"leaves on {device}: raise it or tensor_parallel_size, or lower max_num_seqs"
            )
        pool = min(budget - weights - step, wanted.num_pages * page_bytes)
        if device.platform == "cpu":  # Other programs need the host's memory too.
            pool = min(pool, max(_GIB, weights // 4, least))
        cure = "raise gpu_memory_utilization or tensor_parallel_size"

    pages = pool // page_bytes
    tokens = pages * wanted.page_size
    if pool < least:
        lower = f", or lower max_model_len to {tokens}" if tokens > 1 else ""
        raise OutOfMemoryError(
            f"one sequence needs a KV pool of {_size(least)}, and there is {_size(pool)}: "
            f"{cure}{lower}"
        )
    return MemoryPlan(
        weight_bytes=weights,
        kv_pool_bytes=pages * page_bytes,
        step_bytes=step,
        kv_pool_tokens=tokens,
    )


def _estimate_step_bytes(parts: Parts, limits: Limits) -> int:
    spec, shape = parts.spec, parts.spec.layers[-1].shape
    heads = sum(axis.local_size for axis in parts.heads(shape))
    mlp = shape.mlp_size + (shape.experts.chosen * shape.experts.size if shape.experts else 0)
    per_token = 5 * spec.hidden_size + 3 * mlp // parts.devices + 4 * heads * shape.head_dim
    logit_rows = 2 * limits.max_seqs + 6 * max(limits.max_seqs, SCORE_ROWS)
    return 4 * (limits.max_tokens * per_token + logit_rows * spec.vocab_size)


def _budget(device: jax.Device, options: EngineOptions) -> int:
    share = options.gpu_memory_utilization
    if device.platform == "cpu":  # Virtual devices divide one memory.
        return int(share * _host_memory()) // options.tensor_parallel_size
    stats = device.memory_stats()
    return int(share * stats["bytes_limit"]) - stats["bytes_in_use"]


def _host_memory() -> int:
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    try:
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):  # No cgroup, or a limit of "max".
        return total


def _size(count: int) -> str:
    for unit, name in ((_GIB, "GiB"), (2**20, "MiB"), (2**10, "KiB")):
        if count >= unit:
            return f"{count / unit:.2f} {name}"
    return f"{count} bytes"
