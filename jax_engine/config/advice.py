"""Finds the smallest changes of options that make an engine fit, by planning each of them."""

import bisect
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from jax_engine.config.engine_config import EngineConfig, layer_bytes, resolve_config
from jax_engine.errors import InvalidInputError, OutOfMemoryError
from jax_engine.loaders.description import ModelDescription
from jax_engine.memory.plan import size
from jax_engine.options import EngineOptions
from jax_engine.pallas_kernels.numerics import ceil_div
from jax_engine.platforms.chips import GIB
from jax_engine.platforms.hardware import Hardware

Change = dict[str, Any]

# With max_model_len unset, a change counts only if it leaves room for this many tokens.
_USEFUL_CONTEXT = 2048
_MOST_UTILIZATION = 97  # Percent. The runtime needs a little for itself.


def find_changes(
    config: dict[str, Any], options: EngineOptions, hardware: Hardware
) -> list[Change]:
    """Each of them is enough by itself. They are of one option, unless none of those will do."""
    search = _Search(config, hardware)
    changes = list(search.single_changes(options))
    if not changes and search.is_dense:
        base: Change = {"quantization": "int4"}
        changes = [
            base | more for more in search.single_changes(dataclasses.replace(options, **base))
        ]
    return changes


def require_fit(config: EngineConfig, model_config: dict[str, Any], options: EngineOptions) -> None:
    if config.problem is None:
        return
    advice, memory = (
        "no option makes it fit: use a smaller model, or more or larger devices",
        config.memory,
    )
    if changes := find_changes(model_config, options, config.hardware):
        texts = (" with ".join(f"{name}={value!r}" for name, value in c.items()) for c in changes)
        advice = "any of these makes it fit: " + "; ".join(texts)
    raise OutOfMemoryError(
        f"{config.problem}, on {config.hardware.name} ({size(memory.device_bytes)} in all, of "
        f"which {size(memory.held_bytes)} was held before the engine started); {advice}"
    )


@dataclasses.dataclass(frozen=True)
class _Search:
    """Tries each option's values on one model and one machine."""

    config: dict[str, Any]
    hardware: Hardware

    def single_changes(self, options: EngineOptions) -> Iterator[Change]:
        for name, values in self._candidates(options).items():
            # Values are in order of how much they save, so the first that fits can be bisected.
            first = bisect.bisect_left(
                values, True, key=functools.partial(self._fits, options, name)
            )
            if first < len(values):
                yield {name: values[first]}

    @property
    def is_dense(self) -> bool:
        return ModelDescription(self.config, None).scheme is None

    def _candidates(self, options: EngineOptions) -> dict[str, Sequence[Any]]:
        now = self._resolve(options)
        limits, memory, devices = now.scheduler, now.memory, options.tensor_parallel_size
        candidates: dict[str, Sequence[Any]] = {}
        if options.kv_cache_memory_bytes is None:
            percents = range(int(100 * options.gpu_memory_utilization) + 1, _MOST_UTILIZATION + 1)
            candidates["gpu_memory_utilization"] = [percent / 100 for percent in percents]
        else:
            least = now.cache.bytes_for(_useful_length(now, options))
            room = memory.kv_pool_bytes + memory.headroom_bytes
            candidates["kv_cache_memory_bytes"] = [
                max(room, 1) if memory.headroom_bytes < 0 else least
            ]
        if options.max_model_len is not None:
            candidates["max_model_len"] = [now.max_model_len] * (now.max_model_len > 1)
        if options.block_size is not None and memory.kv_pool_tokens > 0:
            candidates["block_size"] = [options.block_size << shift for shift in range(1, 6)]
        candidates["max_num_seqs"] = _halvings(limits.max_num_seqs, down_to=8)
        candidates["max_num_batched_tokens"] = _halvings(limits.max_num_batched_tokens, down_to=256)
        candidates["kv_cache_dtype"] = ["fp8"] * (options.kv_cache_dtype == "auto")
        candidates["dtype"] = ["bfloat16"] * (now.context.matmul.dtype.itemsize > 2)
        if self.is_dense:
            candidates["quantization"] = ["int8", "int4"]
        if now.topology.num_devices > 1:  # Replicas then share their experts, and none is padded.
            candidates["enable_expert_parallel"] = [True] * (not options.enable_expert_parallel)
        if not now.platform.is_cpu:  # There, these two only move the same memory about.
            most = ceil_div(sum(layer_bytes(now.model)), GIB)
            if self.hardware.host_bytes is not None:
                most = min(most, self.hardware.host_bytes // GIB)
            candidates["cpu_offload_gb"] = range(1, most + 1)
            counts = _halvings(
                2 * (self.hardware.devices // now.topology.data), down_to=devices + 1
            )
            candidates["tensor_parallel_size"] = counts[::-1]
        return candidates

    def _fits(self, options: EngineOptions, name: str, value: Any) -> bool:
        changed = dataclasses.replace(options, **{name: value})
        try:
            return is_useful(self._resolve(changed), changed)
        except InvalidInputError:  # The value does not suit the model, or another option.
            return False

    def _resolve(self, options: EngineOptions) -> EngineConfig:
        model = ModelDescription(self.config, options.quantization)
        return resolve_config(model, options, self.hardware)


def is_useful(config: EngineConfig, options: EngineOptions) -> bool:
    return config.problem is None and config.max_model_len >= _useful_length(config, options)


def _useful_length(config: EngineConfig, options: EngineOptions) -> int:
    return options.max_model_len or min(_USEFUL_CONTEXT, config.spec.usual_length)


def _halvings(count: int, *, down_to: int) -> list[int]:
    return [count >> shift for shift in range(1, count.bit_length()) if count >> shift >= down_to]
