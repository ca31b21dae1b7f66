"""Runs the acceptance suite and the benchmark on this machine's devices, and writes a report.

Usage: python -m tpu_tests [--report FILE] [--model MODEL] [--dummy-weights] [-- pytest's arguments]

A TPU serves one process at a time, so each part is a process of its own, and this one has no JAX.
"""

import argparse
import collections
import json
import os
import platform
import shlex
import subprocess
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path
from xml.etree import ElementTree

from tests.support.configs import LLAMA_8B
from tests.support.environment import use_the_accelerator_if_any
from tpu_tests.markdown import quoted, table
from tpu_tests.speed import report

ROOT = Path(__file__).parents[1]
PACKAGES = ("jax", "libtpu", "flax", "transformers", "torch")
MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DUMMY_MINUTES = 7.5


def parse_arguments():
    parser = argparse.ArgumentParser(
        prog="python -m tpu_tests", description=__doc__.splitlines()[0]
    )
    parser.add_argument("--report", type=Path, default=Path("hardware-report.md"))
    parser.add_argument("--model", help=f"By default {MODEL}")
    parser.add_argument(
        "--dummy-weights",
        action="store_true",
        help="Needs no network: times Llama 3.1 8B, or --model's config, beside PyTorch",
    )
    parser.add_argument(
        "--minutes",
        type=float,
        help=f"Starts no test after this long; with dummy weights, {DUMMY_MINUTES} by default",
    )
    parser.add_argument("--engine-flags", default="", help="For the benchmark, in one string")
    parser.add_argument("--workload", action="append", help="By default single, batch and prefill")
    parser.add_argument("pytest", nargs="*", help="By default, all that use the devices")
    chosen = parser.parse_args()
    if not os.access(chosen.report.parent, os.W_OK):
        parser.error(f"the report cannot be written to {chosen.report.parent}")
    if chosen.dummy_weights and chosen.workload:
        parser.error("--dummy-weights has workloads of its own, so it excludes --workload")
    return chosen


def main():
    chosen = parse_arguments()
    use_the_accelerator_if_any()
    if chosen.dummy_weights:
        os.environ["HF_HUB_OFFLINE"] = "1"
    if minutes := chosen.minutes or chosen.dummy_weights * DUMMY_MINUTES:
        os.environ["TPU_TESTS_DEADLINE"] = str(time.time() + 60 * minutes)

    try:
        speed, measured = measure(chosen), True
    except subprocess.CalledProcessError as error:
        speed, measured = ["The benchmark failed:", "", *quoted(error.stderr)], False
    tests_passed, tests = run_tests(chosen.pytest or [*in_parallel(), *all_tests()])
    passed = tests_passed and measured
    lines = [f"# jax-engine hardware report: {'passed' if passed else 'FAILED'}", "", *versions()]
    lines += ["", "## Tests", "", *tests, "", "## Speed", "", *speed, ""]
    chosen.report.write_text("\n".join(lines), encoding="utf-8")
    print(f"{lines[0][2:]}. It is in {chosen.report}.")
    return int(not passed)


def measure(chosen):
    flags = shlex.split(chosen.engine_flags)
    if not chosen.dummy_weights:
        workloads = chosen.workload or ["single", "batch", "prefill"]
        return report.of_a_model([chosen.model or MODEL, *flags], workloads)
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(LLAMA_8B))
        return report.of_dummy_weights(
            chosen.model or folder, flags, chosen.model or "Llama 3.1 8B"
        )


def all_tests():
    """The kernels come first, in case time runs out."""
    paths = [*sorted(ROOT.glob("tpu_tests/test_*.py")), ROOT / "tpu_tests/sampler"]
    return sorted(paths, key=lambda path: path.name != "test_kernels.py")


def in_parallel():
    """The tests mostly compile. Unlike a TPU, a GPU serves several processes."""
    if not os.environ.get("JAX_PLATFORMS", "").startswith(("cpu", "cuda")):
        return []
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    return [f"--numprocesses={min(os.cpu_count(), 12)}"]


def versions():
    found = {each.name: each.version for each in metadata.distributions()}
    names = sorted(name for name in found if name.startswith(PACKAGES))
    system = f"Python {platform.python_version()} on {platform.platform()}"
    return [f"{system}; " + ", ".join(f"{name} {found[name]}" for name in names) + "."]


def run_tests(selection):
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder) / "results.xml"
        command = [
            "pytest",
            "-q",
            "-m",
            "not (deviceless or tpu_compiler)",
            f"--junitxml={results}",
            *selection,
        ]
        status = subprocess.run([sys.executable, "-m", *command], cwd=ROOT).returncode
        if not results.exists():
            return False, [f"pytest stopped with status {status} before it could report."]
        return status == 0, describe_tests(ElementTree.parse(results))


def describe_tests(results):
    counts, skips = collections.defaultdict(collections.Counter), collections.Counter()
    failures = []
    for case in results.iter("testcase"):
        own = counts[case.get("classname")]
        if problems := [*case.iter("failure"), *case.iter("error")]:
            own["failed"] += 1
            failures += ["", *quoted(case.get("name")), *quoted(problems[0].text or "")]
        elif (skip := case.find("skipped")) is not None:
            own["skipped"] += 1
            skips[skip.get("message")] += 1
        else:
            own["passed"] += 1
    rows = [[file, n["passed"], n["failed"], n["skipped"]] for file, n in counts.items()]
    skipped = [f"\n{count} skipped: {reason}." for reason, count in skips.items()]
    return [*table(["File", "Passed", "Failed", "Skipped"], rows), *skipped, *failures]


if __name__ == "__main__":
    sys.exit(main())
