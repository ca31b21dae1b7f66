"""Finds the TPU attention kernel's block sizes, and writes the table that the kernel reads.

Usage: python -m scripts.tuning.tune --chip v6e [--by time]

By default the cost is the compiler's count of bundles, which needs libtpu and no TPU. With
`--by time` each candidate runs on this machine's TPU.
"""

import argparse
import functools
import itertools
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

DECODE_KEYS = (512, 1024, 2048)
PREFILL_KEYS = (256, 512, 1024)
PREFILL_ROWS = (512, 1024)  # More would be mostly padding for short prompts.

Cost = Callable[[str, Any], float]  # Of a phase, with a Tuning.


def bundles(chip: str, head_dim: int, phase: str, tuning: Any) -> float:
    from scripts.tuning import attention_kernels, report

    [candidate] = attention_kernels.ours(chip, head_dim, phase, tuning)
    return report.measure(chip, phase, candidate).per_token


def seconds(chip: str, head_dim: int, phase: str, tuning: Any, *, interpret: bool = False) -> float:
    """For one call. Calls are queued ten at a time, which hides the host's share."""
    import jax

    from scripts.tuning import attention_kernels

    kernel = attention_kernels.our_kernel(chip, head_dim, tuning, interpret=interpret)
    inputs = attention_kernels.our_inputs(kernel, phase, jax.numpy.ones)
    queries, new, pool, *rest = jax.device_put(inputs)
    call, calls, times = jax.jit(kernel, donate_argnums=2), 1 if interpret else 10, []
    for _ in range(2 if interpret else 6):
        start = time.perf_counter()
        for _ in range(calls):
            out, pool = call(queries, new, pool, *rest)
        out.block_until_ready()
        times.append((time.perf_counter() - start) / calls)
    return statistics.median(times[1:])  # The first compiles.


def search(cost: Cost) -> Any:
    """The phases are separate calls, so each has its own best."""
    from jax_engine.pallas_kernels.attention.tpu_blocks import Tuning

    def best(phase: str, candidates: list[Tuning]) -> Tuning:
        costs = {}
        for each in candidates:
            costs[each] = cost(phase, each)
            print(f"{phase}, {each}: {costs[each]:.4g}", flush=True)
        return min(costs, key=costs.__getitem__)

    keys = best("decode", [Tuning(decode_keys=each) for each in DECODE_KEYS]).decode_keys
    shapes = itertools.product(PREFILL_KEYS, PREFILL_ROWS)
    return best("prefill", [Tuning(keys, *shape) for shape in shapes])


def tune(chip: str, by: str, measure: Callable[..., float], table: Path | None = None) -> None:
    from jax_engine.pallas_kernels.attention.tpu_blocks import TABLE, table_key
    from jax_engine.pallas_kernels.tpu_generations import GENERATIONS

    table = table or TABLE
    for head_dim in (64, 128):
        tuning = search(functools.partial(measure, chip, head_dim))
        entries = json.loads(table.read_text())
        entries[table_key(GENERATIONS[chip], head_dim)] = {"by": by, "blocks": tuning._asdict()}
        table.write_text(json.dumps(entries, indent=2, sort_keys=True) + "\n")
    print(f"Wrote {table}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--chip", required=True, choices=("v4", "v5e", "v5p", "v6e", "v7x"))
    parser.add_argument("--by", choices=("bundles", "time"), default="bundles")
    chosen = parser.parse_args()
    if chosen.by == "bundles":
        from scripts.tuning import report  # Before JAX starts, because it sets libtpu up.

        if chosen.chip not in report.CLOCKS:
            parser.error(f"schedules can be read for {' and '.join(report.CLOCKS)} only")
    else:
        from tests.support.environment import use_the_accelerator_if_any

        use_the_accelerator_if_any()
        import jax

        from jax_engine.platforms.hardware import Hardware

        if (here := Hardware.of(jax.devices(), 1)).generation != chosen.chip:
            parser.error(f"--by time needs a {chosen.chip}, and this machine has: {here.name}")
    tune(chosen.chip, chosen.by, bundles if chosen.by == "bundles" else seconds)


if __name__ == "__main__":
    main()
