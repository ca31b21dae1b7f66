"""Prints the static schedule of each TPU attention kernel, at its best block sizes. Needs libtpu.

Usage: python -m scripts.tuning.report [--chip v5e] [--kernel jax-engine] [--all-blocks]
"""

import argparse
import itertools
import sys
from typing import NamedTuple

from scripts.tuning import schedules  # isort: skip
from jax_engine.platforms.chips import TPUS
from scripts.tuning import attention_kernels as workloads
from scripts.tuning.attention_kernels import KERNELS, MODELS, Candidate

# Peak FLOP/s over what the matrix units do in a cycle: 4 x 128 x 128, and 4 x 256 x 256, products.
CLOCKS = {"v5e": TPUS["v5e"].flops / (8 * 128**2), "v6e": TPUS["v6e"].flops / (8 * 256**2)}
PHASES = ("decode", "prefill")


class Result(NamedTuple):
    candidate: Candidate
    loop: schedules.Loop
    per_token: float  # Bundles for each token of the workload's keys, over all heads.
    arithmetic_per_token: float


def measure(chip: str, phase: str, candidate: Candidate) -> Result:
    schedules.compile_for(chip, candidate.function, candidate.arguments)
    loops, (turns, tail_turns) = schedules.read_loops(candidate.kernel), candidate.turns(phase)
    loop = loops[0] if candidate.tail else sorted(loops)[candidate.shorter_loops]
    keys = workloads.CONTEXT * (workloads.DECODES if phase == "decode" else 1)
    whole, arithmetic = (
        (own * turns + tail * tail_turns) / keys
        for own, tail in zip(loop[:2], loops[-1], strict=False)
    )
    return Result(candidate, loop, whole, arithmetic)


def microseconds(chip: str, head_dim: int, result: Result) -> tuple[float, float]:
    """A turn of the loop at the clock, and its block's DMA at the full bandwidth. On paper."""
    size = 4 * head_dim * result.candidate.heads * result.candidate.keys
    return 1e6 * result.loop.bundles / CLOCKS[chip], 1e6 * size / TPUS[chip].bandwidth


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, choices in (
        ("chip", CLOCKS),
        ("model", MODELS),
        ("phase", PHASES),
        ("kernel", KERNELS),
    ):
        parser.add_argument(f"--{name}", action="append", choices=choices)
    parser.add_argument("--all-blocks", action="store_true", help="Not only each kernel's best")
    chosen = parser.parse_args()
    print(
        "| Chip | Model | Phase | Kernel | Block | Bundles a token | Arithmetic alone | Spills "
        "| Matrix slots | VMEM MiB | Loop µs | DMA µs |\n" + "|---" * 12 + "|"
    )
    for chip, model, phase, kernel in itertools.product(
        chosen.chip or CLOCKS,
        chosen.model or MODELS,
        chosen.phase or PHASES,
        chosen.kernel or KERNELS,
    ):
        results = []
        for candidate in KERNELS[kernel](chip, MODELS[model], phase):
            try:
                results.append(measure(chip, phase, candidate))
            except Exception as error:  # A peer's block may not fit, or not compile at all.
                print(f"{kernel} ({candidate.blocks}): {str(error)[:200]}", file=sys.stderr)
        results.sort(key=lambda each: each.per_token)
        for result in results if chosen.all_blocks else results[:1]:
            loop, (busy, copying) = result.loop, microseconds(chip, MODELS[model], result)
            print(
                f"| {chip} | {model} | {phase} | {kernel} | {result.candidate.blocks} "
                f"| {result.per_token:.2f} | {result.arithmetic_per_token:.2f} | {loop.spills} "
                f"| {loop.matrix_use:.0%} | {loop.vmem_bytes / 2**20:.1f} "
                f"| {busy:.2f} | {copying:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
