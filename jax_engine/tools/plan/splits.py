"""The ways to divide a target's devices between replicas and tensor parallelism."""

import dataclasses
from dataclasses import dataclass

from jax_engine.config.advice import is_useful
from jax_engine.config.engine_config import resolve_config
from jax_engine.errors import InvalidInputError
from jax_engine.loaders.description import ModelDescription
from jax_engine.options import EngineOptions
from jax_engine.platforms.hardware import Hardware

# Replicas need no all-reduce and run more sequences, which is worth this much of the cache.
_LEAST_CACHE = 0.75


@dataclass(frozen=True, kw_only=True)
class Split:
    """One way to use all of a target's devices."""

    data_parallel_size: int
    tensor_parallel_size: int
    enable_expert_parallel: bool
    max_model_len: int
    kv_pool_tokens: int  # Of all the replicas.
    is_recommended: bool = False


def find_splits(model: ModelDescription, options: EngineOptions, hardware: Hardware) -> list[Split]:
    """Those that fit, from the most replicas to the fewest."""
    has_experts, splits = any(layer.moe for layer in model.spec.layers), []
    for size in (n for n in range(1, hardware.devices + 1) if hardware.devices % n == 0):
        for spreads in (False, True)[: 1 + has_experts]:
            changed = dataclasses.replace(
                options,
                tensor_parallel_size=size,
                data_parallel_size=hardware.devices // size,
                enable_expert_parallel=spreads,
            )
            try:
                config = resolve_config(model, changed, hardware)
            except InvalidInputError:  # The experts cannot be dealt out evenly.
                continue
            if is_useful(config, changed):
                splits.append(
                    Split(
                        data_parallel_size=changed.data_parallel_size,
                        tensor_parallel_size=size,
                        enable_expert_parallel=spreads,
                        max_model_len=config.max_model_len,
                        kv_pool_tokens=changed.data_parallel_size * config.memory.kv_pool_tokens,
                    )
                )
    best = _recommend(splits) if splits else None
    return [dataclasses.replace(each, is_recommended=each is best) for each in splits]


def _recommend(splits: list[Split]) -> Split:
    """The most replicas that cost none of the context, and little of the cache."""
    longest = max(each.max_model_len for each in splits)
    whole = [each for each in splits if each.max_model_len == longest]
    most = max(each.kv_pool_tokens for each in whole)
    return next(each for each in whole if each.kv_pool_tokens >= _LEAST_CACHE * most)


def table_lines(splits: list[Split]) -> list[str]:
    row = "  {:>8}{:>14}{:>9}{:>15}{:>13}".format
    lines = ["Ways to split these devices that fit"]
    lines.append(row("replicas", "devices each", "experts", "max_model_len", "KV tokens"))
    for each in splits:
        sizes = each.data_parallel_size, each.tensor_parallel_size
        tokens = f"{each.max_model_len:,}", f"{each.kv_pool_tokens:,}"
        lines.append(row(*sizes, "spread" * each.enable_expert_parallel, *tokens))
    for best in (each for each in splits if each.is_recommended):
        lines.append(
            f"Recommended: --data-parallel-size {best.data_parallel_size} "
            f"--tensor-parallel-size {best.tensor_parallel_size}"
            + " --enable-expert-parallel"
            * best.enable_expert_parallel
        )
    return lines
