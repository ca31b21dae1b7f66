"""Times jax-engine and its peers, taking turns so that they meet the same machine."""

import argparse
import contextlib
import json
import math
import random
import statistics
import sys
from pathlib import Path
from typing import IO, Any, NamedTuple

from engines import CORES, LlamaCpp, Worker, local_folder

from jax_engine.serving.bench import workloads
from jax_engine.serving.bench.workloads import BenchRequest

OURS, LLAMA_CPP = "jax-engine", "llama.cpp"
WORKLOADS = {**workloads.WORKLOADS, "long": workloads.uniform(1, 8000, 128, workloads.GREEDY)}
# Only vLLM can take requests of different lengths, or these sampling settings, as one batch.
SERVING_WORKLOADS = ("mixed", "batch-sampled")
FLOATS = ("bfloat16", "float32")
# With only AVX2, vLLM finds no matmul for bfloat16, and its warm-up alone takes many minutes.
_FLAGS = Path("/proc/cpuinfo").read_text().split()
VLLM_FLOATS = FLOATS[1:] if "avx2" in _FLAGS and "avx512f" not in _FLAGS else FLOATS
# For each precision, the settings of each engine. Which is the fastest depends on the processor.
SETTINGS = {
    "bf16": {
        OURS: FLOATS[:1],
        "vLLM": VLLM_FLOATS,
        "transformers": FLOATS,
        LLAMA_CPP: ("BF16", "F16"),
    },
    "int8": {OURS: ("int8_full",), LLAMA_CPP: ("Q8_0",)},
    "int4": {OURS: ("int4_mixed",), LLAMA_CPP: ("Q4_0",)},
}
TRIAL_SCALE = 8  # A trial has this many times fewer tokens.
# A setting goes no further if it is so much slower than its engine's best, or than any peer.
# Fixed costs differ between engines, so a trial ranks them only roughly.
TRIAL_MARGINS, MARGINS = (1.25, 2.0), (1.1, 1.1)
LOADING_SECONDS = 1800


class Entrant(NamedTuple):
    """An engine at one of its settings."""

    precision: str
    name: str
    setting: str


Engine = Worker | LlamaCpp
Times = dict[Entrant, list[float]]  # Infinity: it was given up.


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/compare", description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument(
        "--workload", action="append", choices=WORKLOADS, help="By default all but long"
    )
    parser.add_argument("--precision", action="append", choices=SETTINGS, help="By default bf16")
    parser.add_argument("--without", action="append", choices=[*SETTINGS["bf16"]][1:], default=[])
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--json", type=Path, metavar="FILE", help="Also write every run here")
    parser.add_argument("--envs", type=Path, required=True, help=argparse.SUPPRESS)
    return parser.parse_args()


class Contest:
    """Starts each engine when it is first needed, and times the entrants in turns."""

    def __init__(self, model: Path, envs: Path, log: IO[str]) -> None:
        self.facts: dict[Entrant, Any] = {}
        self._model, self._envs, self._log, self._rng = model, envs, log, random.Random(0)
        self._vocab = json.loads((model / "config.json").read_text())["vocab_size"]
        self._engines: dict[Entrant, Engine] = {}

    def run(self, workload: str, entrants: list[Entrant], runs: int) -> Times:
        if workload in SERVING_WORKLOADS:
            entrants = [x for x in entrants if x.precision == "bf16" and x.name in (OURS, "vLLM")]
        trial = self._turn(workload, entrants, TRIAL_SCALE)
        entrants = contenders(trial, *TRIAL_MARGINS)
        times: Times = {each: [] for each in entrants}
        for number in range(runs):
            turn = self._turn(workload, entrants, 1)
            for entrant, seconds in turn.items():
                times[entrant].append(seconds)
            entrants = entrants if number else contenders(turn, *MARGINS)
        return {each: times[each] for each in entrants}

    def close(self) -> None:
        for engine in self._engines.values():
            engine.close()

    def _turn(self, workload: str, entrants: list[Entrant], scale: int) -> dict[Entrant, float]:
        jobs, times = shrunk(WORKLOADS[workload](self._rng, self._vocab), scale), {}
        for entrant in entrants:
            engine = self._engines[entrant] = self._engines.get(entrant) or self._start(entrant)
            if isinstance(engine, Worker):  # llama.cpp warms itself up.
                tiny = shrunk(WORKLOADS[workload](self._rng, self._vocab), 10**6)
                engine.time(tiny, LOADING_SECONDS)
            ours = max((x for each, x in times.items() if each.name == OURS), default=86_400)
            try:
                times[entrant] = engine.time(jobs, 20 + 4 * ours)
            except TimeoutError:
                times[entrant] = math.inf
                del self._engines[entrant]
            self.facts[entrant] = engine.facts
            print(f"{workload}/{scale}, {entrant[1:]}: {times[entrant]:.2f} s", file=sys.stderr)
        return times

    def _start(self, entrant: Entrant) -> Engine:
        if entrant.name == LLAMA_CPP:
            return LlamaCpp(self._envs, self._model, entrant.setting, self._log)
        env = self._envs / ("run" if entrant.name == OURS else entrant.name.lower())
        return Worker(entrant.name, env, self._model, entrant.setting, self._log)


def shrunk(jobs: list[BenchRequest], scale: int) -> list[BenchRequest]:
    def fewer(count: int) -> int:
        return max(min(count, 2), count // scale)

    return [
        BenchRequest(prompt[: fewer(len(prompt))], {**own, "max_tokens": fewer(own["max_tokens"])})
        for prompt, own in jobs
    ]


def contenders(times: dict[Entrant, float], own_margin: float, margin: float) -> list[Entrant]:
    """Ours, and the peers that are near the fastest of their own precision."""
    peers = {each: seconds for each, seconds in times.items() if each.name != OURS}

    def is_near(entrant: Entrant) -> bool:
        rivals = {each: x for each, x in peers.items() if each.precision == entrant.precision}
        own = min(x for each, x in rivals.items() if each.name == entrant.name)
        return peers[entrant] < min(own_margin * own, margin * min(rivals.values()))

    return [each for each in times if each not in peers or is_near(each)]


def print_rows(workload: str, times: Times) -> None:
    medians = {each: statistics.median(runs) for each, runs in times.items()}
    peers = sorted((each for each in medians if each.name != OURS), key=medians.__getitem__)
    for ours in (each for each in medians if each.name == OURS):
        if peer := next((each for each in peers if each.precision == ours.precision), None):
            ratios = [medians[each] / medians[ours] for each in (peer, peers[0])]
            print(
                f"| `{workload}` | {ours.setting} | {medians[ours]:.2f} | {peer.name} "
                f"{peer.setting} | {medians[peer]:.2f} | **{ratios[0]:.2f}** | {ratios[1]:.2f} |",
                flush=True,
            )


def main() -> None:
    arguments, results = parse_arguments(), {}
    entrants = [
        Entrant(precision, name, setting + variant)
        for precision in arguments.precision or ["bf16"]
        for name, settings in SETTINGS[precision].items()
        if name not in arguments.without
        for setting in settings
        for variant in (["", ", flash attention"] if name == LLAMA_CPP else [""])
    ]
    print(f"Median seconds on {len(CORES)} cores.\n")
    times_of = "| Workload | Our weights | jax-engine | Fastest peer | Its time |"
    print(times_of, "Speedup | At any precision |")
    print("|---" * 7 + "|")
    with (
        (arguments.envs / "compare.log").open("w") as log,
        contextlib.closing(Contest(local_folder(arguments.model), arguments.envs, log)) as contest,
    ):
        for workload in arguments.workload or workloads.WORKLOADS:
            print_rows(workload, times := contest.run(workload, entrants, arguments.runs))
            results[workload] = {" ".join(each[1:]): runs for each, runs in times.items()}
    for (_, name, setting), own in contest.facts.items():
        peak = f", peak memory {own['peak_bytes'] / 2**30:.2f} GiB" if name == OURS else ""
        print(f"\n{name} {setting}: {own.get('version')}{peak}")
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=2).replace("Infinity", "null"))


if __name__ == "__main__":
    main()
