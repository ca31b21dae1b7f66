"""The lines that tell an operator what the engine runs on, and how busy it is."""

import asyncio
import time
from typing import TYPE_CHECKING

from jax_engine.serving.core.failures import logger
from jax_engine.serving.core.service import Service

if TYPE_CHECKING:
    from jax_engine import AsyncLLM

_COUNTERS = ("prompt_tokens", "generation_tokens", "prefix_cache_hits")


def log_engine(llm: "AsyncLLM") -> None:
    import jax

    info, memory, available = llm.info, llm.memory_plan, jax.device_count()
    idle = f"{available - info.num_devices} idle"
    if available > info.num_devices:
        idle += " (see --data-parallel-size and --tensor-parallel-size)"
    replicas = f" as {info.data_parallel_size} replicas" * (info.data_parallel_size > 1)
    lines = (
        f"devices: {info.num_devices} x {info.device} in use{replicas}, {idle}",
        f"dtype: {info.dtype}, attention: {info.attention_kernel}, matmul: {info.matmul_kernel}",
        f"KV cache: {memory.kv_pool_bytes / 2**20:,.1f} MiB on each device, "
        f"{memory.kv_pool_tokens:,} tokens for each replica, max_model_len: {llm.max_model_len:,}",
    )
    for line in lines:
        logger.info("jax-engine: %s", line)


async def watch_load(service: Service) -> None:
    """Keeps the metrics' rates current, and logs them unless the server is idle."""
    metrics, options = service.metrics, service.options

    def totals() -> list[float]:
        value = metrics.registry.get_sample_value
        return [
            time.monotonic(),
            *(value(f"vllm:{x}_total", metrics.labels) or 0 for x in _COUNTERS),
        ]

    earlier = totals()
    while True:
        await asyncio.sleep(options.log_stats_interval)
        now, stats = totals(), service.llm.stats
        seconds, prompt, output, hits = (new - old for new, old in zip(now, earlier, strict=True))
        earlier, metrics.output_rate = now, output / seconds
        metrics.hit_rate = hits / prompt if prompt else metrics.hit_rate
        if (prompt or output or stats.running or stats.waiting) and not options.disable_log_stats:
            logger.info(
                "jax-engine: prompts: %.1f tokens/s, generation: %.1f tokens/s, running: %d, "
                "waiting: %d, KV cache: %.1f%%, prefix cache hit rate: %.1f%%",
                *(prompt / seconds, metrics.output_rate, stats.running, stats.waiting),
                *(100 * stats.used_pages / stats.total_pages, 100 * metrics.hit_rate),
            )
