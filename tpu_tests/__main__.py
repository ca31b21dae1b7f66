"""Runs the acceptance suite and the benchmark on this machine's devices, and writes a report.

Usage: python -m tpu_tests [--report FILE] [--model MODEL] [-- arguments for pytest]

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
from importlib import metadata
from pathlib import Path
from xml.etree import ElementTree

from tests.support.environment import use_the_accelerator_if_any

ROOT = Path(__file__).parents[1]
PACKAGES = ("jax", "libtpu", "flax", "transformers", "torch")


def main():
    parser = argparse.ArgumentParser(
        prog="python -m tpu_tests", description=__doc__.splitlines()[0]
    )
    parser.add_argument("--report", type=Path, default=Path("hardware-report.md"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--engine-flags", default="", help="For the benchmark, in one string")
    parser.add_argument("--workload", action="append", help="By default single, batch and prefill")
    parser.add_argument("pytest", nargs="*", help="By default, all that use the devices")
    chosen = parser.parse_args()
    if not os.access(chosen.report.parent, os.W_OK):
        parser.error(f"the report cannot be written to {chosen.report.parent}")
    use_the_accelerator_if_any()

    tests_passed, tests = run_tests(chosen.pytest or ["tpu_tests"])
    engine = [chosen.model, *shlex.split(chosen.engine_flags)]
    try:
        speed, measured = measure(engine, chosen.workload or ["single", "batch", "prefill"]), True
    except subprocess.CalledProcessError as error:
        speed, measured = ["The benchmark failed:", "", *quoted(error.stderr)], False
    passed = tests_passed and measured
    lines = [f"# jax-engine hardware report: {'passed' if passed else 'FAILED'}", "", *versions()]
    lines += ["", "## Tests", "", *tests, "", "## Speed", "", *speed, ""]
    chosen.report.write_text("\n".join(lines), encoding="utf-8")
    print(f"{lines[0][2:]}. It is in {chosen.report}.")
    return int(not passed)


def versions():
    found = {each.name: each.version for each in metadata.distributions()}
    names = sorted(name for name in found if name.startswith(PACKAGES))
    system = f"Python {platform.python_version()} on {platform.platform()}"
    return [f"{system}; " + ", ".join(f"{name} {found[name]}" for name in names) + "."]


def run_tests(selection):
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder) / "results.xml"
        command = ["pytest", "-q", "-m", "not tpu_compiler", f"--junitxml={results}", *selection]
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


def measure(engine, workloads):
    def ask(command, *flags):
        whole = [sys.executable, "-m", "jax_engine", command, *engine, "--json", *flags]
        return json.loads(subprocess.run(whole, capture_output=True, text=True, check=True).stdout)

    bench = ask("bench", *(f"--workload={name}" for name in workloads))
    latencies = ask("bench", "--input-len=16", "--output-len=64")["results"]
    limits = ask("plan")["speed_limits"]
    [step_ms] = [row["p50_ms"] for row in latencies if row["latency"] == "between_tokens"]
    share = 1000 / step_ms / limits["one_request"]
    rows = [
        [row["workload"], f"{row['seconds']:.3f}", f"{row['total_tokens_per_s']:.0f}"]
        for row in bench["results"]
    ]
    return [
        "{model} in {dtype} on {num_devices} x {device}. Attention: {attention_kernel}. "
        "Products: {matmul_kernel}.".format(**bench),
        "",
        *table(["Workload", "Median seconds", "Tokens a second, in and out"], rows),
        "",
        f"A decode step of one request takes {step_ms:.2f} ms, so it reads its weights at "
        f"**{share:.1%} of the memory bandwidth** ({limits['bandwidth'] / 1e9:.0f} GB/s a device, "
        + ("measured here)." if limits["is_measured"] else "the maker's figure)."),
    ]


def table(heading, rows):
    return [
        "| " + " | ".join(map(str, row)) + " |" for row in (heading, ["---"] * len(heading), *rows)
    ]


def quoted(text):
    return [f"    {line}" for line in text.splitlines()[-40:]]


if __name__ == "__main__":
    sys.exit(main())
