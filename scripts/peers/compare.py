"""Times jax-engine and its peers in bf16, taking turns so that they meet the same machine."""

import argparse
import json
import math
import random
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from engines import CORES, LlamaCpp, Worker

from jax_engine.loaders.model_files import ModelFiles
from jax_engine.loaders.weight_files import open_tensors
from jax_engine.serving.bench.workloads import WORKLOADS, Job

OURS = "jax-engine"
# The others cannot take requests of different lengths, or these sampling settings, as one batch.
SERVING_ENGINES = (OURS, "vLLM")
SERVING_WORKLOADS = ("mixed", "batch-sampled")
LOADING_SECONDS = 1800

Engine = Worker | LlamaCpp
Times = dict[str, dict[str, list[float]]]  # By workload and engine. Infinity: it was given up.


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/compare", description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--workload", action="append", choices=WORKLOADS, help="By default all")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument(
        "--give-up",
        type=float,
        default=4,
        metavar="TIMES",
        help="Drop a peer from a workload once it takes this many times our time, and a minute (4)",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="Also write every run here")
    parser.add_argument("--envs", type=Path, required=True, help=argparse.SUPPRESS)
    return parser.parse_args()


def measure(
    starters: dict[str, Callable[[], Engine]], vocab: int, arguments: argparse.Namespace
) -> tuple[Times, dict[str, Any]]:
    rng = random.Random(0)
    times: Times = {name: {} for name in arguments.workload or WORKLOADS}
    engines: dict[str, Engine] = {}
    facts = {}
    try:
        for _ in range(arguments.runs):
            for workload, results in times.items():
                jobs = WORKLOADS[workload](rng, vocab)
                for name in SERVING_ENGINES if workload in SERVING_WORKLOADS else starters:
                    runs = results.setdefault(name, [])
                    if math.inf in runs:
                        continue
                    if name not in engines:
                        engines[name] = starters[name]()
                    if isinstance(engines[name], Worker):  # llama.cpp warms itself up.
                        engines[name].time(warm_up_jobs(jobs, rng, vocab), LOADING_SECONDS)
                    facts[name] = engines[name].facts
                    limit = (
                        86_400 if name == OURS else max(60, arguments.give_up * results[OURS][-1])
                    )
                    try:
                        runs.append(engines[name].time(jobs, limit))
                        facts[name] = engines[name].facts
                    except TimeoutError:
                        runs.append(math.inf)
                        del engines[name]
                    print(f"{workload}, {name}: {runs[-1]:.2f} s", file=sys.stderr)
    finally:
        for engine in engines.values():
            engine.close()
    return times, facts


def warm_up_jobs(jobs: list[Job], rng: random.Random, vocab: int) -> list[Job]:
    """As many requests, with the same settings, but tiny."""
    return [Job(rng.choices(range(vocab), k=2), {**job.params, "max_tokens": 2}) for job in jobs]


def print_report(times: Times, facts: dict[str, Any], give_up: float) -> None:
    names = list(facts)
    print(f"Median seconds on {len(CORES)} cores.\n")
    print("| Workload |", " | ".join(names), "| Our speed over the fastest peer's |")
    print("|---" * (len(names) + 2) + "|")
    for workload, results in times.items():
        medians = {name: statistics.median(runs) for name, runs in results.items()}
        cells = [f"{medians[name]:.2f}" if name in medians else "" for name in names]
        ratio = min(value for name, value in medians.items() if name != OURS) / medians[OURS]
        print(
            "|",
            " | ".join([workload, *cells, f"{ratio:.2f}"]).replace("inf", f"over {give_up:g}x"),
            "|",
        )
    ours = facts[OURS]
    print(
        f"\n{OURS}'s peak memory: {ours['peak_bytes'] / 2**30:.2f} GiB, "
        f"of which weights and KV pool {ours['weights_and_pool_bytes'] / 2**30:.2f} GiB."
    )
    print("Versions:", "; ".join(f"{name} {each['version']}" for name, each in facts.items()))


def main() -> None:
    arguments = parse_arguments()
    files = ModelFiles(arguments.model, show_progress=True)
    open_tensors(files, "safetensors", "cpu")  # Downloads them.
    model, envs = files.folder.resolve(), arguments.envs
    with (envs / "compare.log").open("w") as log:
        llama = envs / "llama.cpp", envs / "transformers", model, log
        starters: dict[str, Callable[[], Engine]] = {
            OURS: lambda: Worker(OURS, envs / "run", model, log),
            "llama.cpp": lambda: LlamaCpp(*llama, flash_attention=False),
            "llama.cpp, flash attention": lambda: LlamaCpp(*llama, flash_attention=True),
            "vLLM": lambda: Worker("vLLM", envs / "vllm", model, log),
            "transformers": lambda: Worker("transformers", envs / "transformers", model, log),
        }
        times, facts = measure(starters, files.config()["vocab_size"], arguments)
    print_report(times, facts, arguments.give_up)
    if arguments.json:
        record = json.dumps({"seconds": times, "engines": facts}, indent=2)
        arguments.json.write_text(record.replace("Infinity", "null"))


if __name__ == "__main__":
    main()
