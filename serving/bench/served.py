"""Times workloads on a running server."""

import asyncio
import random
import time
from dataclasses import dataclass, field

import numpy as np

from jax_engine import JaxEngineError
from jax_engine.serving.bench.measure import require_room, throughput_row
from jax_engine.serving.bench.remote import Remote
from jax_engine.serving.bench.workloads import GREEDY, BenchRequest, Workload, uniform

_PERCENTILES = (50, 90, 99)


@dataclass
class _Samples:
    runs: list[float] = field(default_factory=list)
    first: list[float] = field(default_factory=list)
    between: list[float] = field(default_factory=list)


async def measure(
    remote: Remote, workloads: dict[str, Workload], runs: int, concurrency: int | None
) -> list[dict[str, object]]:
    longest, vocab = await remote.sizes()
    rng = random.Random()  # The server's prefix cache outlives this process.
    shapes = {name: workload(rng, vocab) for name, workload in workloads.items()}
    for jobs in shapes.values():
        require_room(jobs, longest)
    await _run(remote, uniform(2, 1, 1, GREEDY)(rng, vocab), concurrency, _Samples())
    samples = {name: _Samples() for name in workloads}
    for name in [*workloads] * runs:
        await _run(remote, workloads[name](rng, vocab), concurrency, samples[name])
    return [
        throughput_row(name, shapes[name], each.runs)
        | _percentiles("ttft", each.first)
        | _percentiles("itl", each.between)
        for name, each in samples.items()
    ]


async def _run(
    remote: Remote, jobs: list[BenchRequest], concurrency: int | None, samples: _Samples
) -> None:
    places = asyncio.Semaphore(concurrency or len(jobs))

    async def send(job: BenchRequest) -> None:
        async with places:
            tokens, latest = 0, time.perf_counter()
            async for count in remote.tokens(job):
                if count:
                    now = time.perf_counter()
                    (samples.between if tokens else samples.first).append(now - latest)
                    tokens, latest = tokens + count, now
        if tokens != job.params["max_tokens"]:
            raise JaxEngineError(f"the server sent {tokens} of {job.params['max_tokens']} tokens")

    start = time.perf_counter()
    await asyncio.gather(*map(send, jobs))
    samples.runs.append(time.perf_counter() - start)


def _percentiles(name: str, seconds: list[float]) -> dict[str, object]:
    return {
        f"{name}_p{p}_ms": 1000 * float(np.percentile(seconds, p)) if seconds else None
        for p in _PERCENTILES
    }
