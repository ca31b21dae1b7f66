"""Times jax-engine and its peers, taking turns so that they meet the same machine."""

import argparse
import functools
import json
import math
import random
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from engines import CORES, GGUF_TYPES, LlamaCpp, Worker, local_folder

from jax_engine.serving.bench import workloads
from jax_engine.serving.bench.workloads import BenchRequest

OURS = "jax-engine"
WORKLOADS = {**workloads.WORKLOADS, "long": workloads.uniform(1, 8000, 128, workloads.GREEDY)}
# The others cannot take requests of different lengths, or these sampling settings, as one batch.
SERVING_ENTRANTS = ((OURS, "bf16"), ("vLLM", "bf16"))
SERVING_WORKLOADS = ("mixed", "batch-sampled")
FAMILIES = (OURS, "vLLM", "llama.cpp", "llama.cpp with flash attention", "transformers")
LOADING_SECONDS = 1800

Engine = Worker | LlamaCpp
Entrant = tuple[str, str]  # An engine's name and its precision.
Times = dict[str, dict[Entrant, list[float]]]  # By workload. Infinity: it was given up.


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/compare", description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument(
        "--workload", action="append", choices=WORKLOADS, help="By default all but long"
    )
    parser.add_argument("--precision", action="append", choices=GGUF_TYPES, help="By default bf16")
    parser.add_argument("--without", action="append", choices=FAMILIES[1:], default=[])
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
    starters: dict[Entrant, Callable[[], Engine]], vocab: int, arguments: argparse.Namespace
) -> tuple[Times, dict[Entrant, Any]]:
    rng = random.Random(0)
    times: Times = {name: {} for name in arguments.workload or workloads.WORKLOADS}
    engines: dict[Entrant, Engine] = {}
    facts = {}
    try:
        for turn in range(arguments.runs):
            for workload, results in times.items():
                jobs = WORKLOADS[workload](rng, vocab)
                for entrant, start in starters.items():
                    name, precision = entrant
                    if workload in SERVING_WORKLOADS and entrant not in SERVING_ENTRANTS:
                        continue
                    if turn and is_outrun(entrant, results):
                        continue
                    engine = engines[entrant] = engines.get(entrant) or start()
                    if isinstance(engine, Worker):  # llama.cpp warms itself up.
                        engine.time(warm_up_jobs(jobs, rng, vocab), LOADING_SECONDS)
                    limit = 86_400
                    if name != OURS:
                        limit = max(60, arguments.give_up * results[OURS, precision][-1])
                    try:
                        seconds = engine.time(jobs, limit)
                    except TimeoutError:
                        seconds = math.inf
                        del engines[entrant]
                    results.setdefault(entrant, []).append(seconds)
                    facts[entrant] = engine.facts
                    print(f"{workload}, {name}, {precision}: {seconds:.2f} s", file=sys.stderr)
    finally:
        for engine in engines.values():
            engine.close()
    return times, facts


def fastest_peer(results: dict[Entrant, list[float]], precision: str | None = None) -> float:
    peers = (
        runs for (name, own), runs in results.items() if name != OURS and precision in (None, own)
    )
    return min(map(statistics.median, peers), default=math.nan)


def is_outrun(entrant: Entrant, results: dict[Entrant, list[float]]) -> bool:
    """A peer that is far behind one of its own precision, or in bfloat16, decides no ratio."""
    behind = any(
        min(results[entrant]) > 1.3 * fastest_peer(results, each) for each in (entrant[1], "bf16")
    )
    return entrant[0] != OURS and (behind or math.inf in results[entrant])


def warm_up_jobs(jobs: list[BenchRequest], rng: random.Random, vocab: int) -> list[BenchRequest]:
    """As many requests, with the same settings, but tiny."""
    return [
        BenchRequest(rng.choices(range(vocab), k=2), {**job.params, "max_tokens": 2})
        for job in jobs
    ]


def print_report(times: Times, facts: dict[Entrant, Any]) -> None:
    names = list(dict.fromkeys(name for name, _ in facts))

    def cell(runs: list[float] | None) -> str:
        if runs is None or math.inf in runs:
            return "" if runs is None else "stopped"
        return f"{statistics.median(runs):.2f}" + "*" * (len(runs) == 1)

    print(f"Median seconds on {len(CORES)} cores. A star marks a single run.\n")
    print("| Workload |", " | ".join(names), "| Over the fastest peer | At any precision |")
    print("|---" * (len(names) + 3) + "|")
    for workload, results in times.items():
        for precision in (own for name, own in results if name == OURS):
            ours = statistics.median(results[OURS, precision])
            cells = [cell(results.get((name, precision))) for name in names]
            ratios = [f"{fastest_peer(results, each) / ours:.2f}" for each in (precision, None)]
            print(
                "|",
                " | ".join([f"{workload}, {precision}", *cells, *ratios]).replace("nan", ""),
                "|",
            )
    for (name, precision), own in facts.items():
        peak = f", peak memory {own['peak_bytes'] / 2**30:.2f} GiB" if name == OURS else ""
        print(f"\n{name}, {precision}: {own['version']}{peak}")


def main() -> None:
    arguments = parse_arguments()
    model, envs = local_folder(arguments.model), arguments.envs
    with (envs / "compare.log").open("w") as log:
        starters: dict[Entrant, Callable[[], Engine]] = {}
        for precision in arguments.precision or ["bf16"]:
            worker = functools.partial(Worker, model=model, precision=precision, log=log)
            llama = functools.partial(LlamaCpp, envs, model, precision, log)
            own = {
                OURS: functools.partial(worker, OURS, envs / "run"),
                FAMILIES[2]: functools.partial(llama, flash_attention=False),
                FAMILIES[3]: functools.partial(llama, flash_attention=True),
            }
            if precision == "bf16":
                for name in ("vLLM", "transformers"):
                    own[name] = functools.partial(worker, name, envs / name.lower())
            starters |= {(n, precision): own[n] for n in own if n not in arguments.without}
        vocab = json.loads((model / "config.json").read_text())["vocab_size"]
        times, facts = measure(starters, vocab, arguments)
    print_report(times, facts)
    if arguments.json:
        runs = {each: {", ".join(k): v for k, v in times[each].items()} for each in times}
        arguments.json.write_text(json.dumps(runs, indent=2).replace("Infinity", "null"))


if __name__ == "__main__":
    main()
