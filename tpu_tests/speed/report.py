"""The hardware report's section on speed. Each measurement is a process of its own."""

import collections
import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from tpu_tests.markdown import quoted, table
from tpu_tests.speed.workloads import WORKLOADS

HEADING = (
    "{model} in {dtype} on {num_devices} x {device}. Attention: {attention_kernel}. "
    "Products: {matmul_kernel}."
)
KERNELS_SHOWN = 8


def of_a_model(engine, workloads):
    """`engine` is the model and its flags."""

    def ask(command, *flags):
        return output_of("jax_engine", command, *engine, "--json", *flags)

    bench = ask("bench", *(f"--workload={name}" for name in workloads))
    latencies = ask("bench", "--input-len=16", "--output-len=64")["results"]
    limits = ask("plan")["speed_limits"]
    [step_ms] = [row["p50_ms"] for row in latencies if row["latency"] == "between_tokens"]
    rows = [
        [row["workload"], f"{row['seconds']:.3f}", f"{row['total_tokens_per_s']:.0f}"]
        for row in bench["results"]
    ]
    return [
        HEADING.format(**bench),
        "",
        *table(["Workload", "Median seconds", "Tokens a second, in and out"], rows),
        "",
        share_of_bandwidth(step_ms, limits),
    ]


def of_dummy_weights(folder, flags, name):
    ours = output_of("tpu_tests.speed.engine", folder, *flags)
    limits = output_of("jax_engine", "plan", folder, *flags, "--json")["speed_limits"]
    theirs, note = baseline(folder, is_cpu=ours["info"]["device"] == "cpu")
    rows, profiles = [], []
    for title, workload in WORKLOADS.items():
        seconds, other = ours["results"][title]["step_seconds"], theirs.get(title)
        compared = (
            [f"{workload.tokens / other:.0f}", f"{other / seconds:.2f}"] if other else ["", ""]
        )
        rows.append([title, f"{1000 * seconds:.2f}", f"{workload.tokens / seconds:.0f}", *compared])
        kernels = collections.Counter(ours["results"][title]["kernels"])
        largest = [*kernels.most_common(KERNELS_SHOWN), ("all kernels", kernels.total())]
        times = [[f"`{kernel[:70]}`", f"{1e6 * each:.0f}"] for kernel, each in largest]
        profiles += ["", *table([title, "µs a step"], times)]
    return [
        HEADING.format(**ours["info"] | {"model": f"{name}, with dummy weights,"}),
        "",
        *table(["Workload", "ms a step", "Tokens a second", "PyTorch's", "Ours over it"], rows),
        "",
        share_of_bandwidth(1000 * ours["results"]["One request"]["step_seconds"], limits),
        *note,
        "",
        "## Profile by kernel",
        *profiles,
    ]


def baseline(folder, *, is_cpu):
    """Seconds by workload, and why there are none. The engine's figures stand without it."""
    if find_spec("torch") is None:
        return {}, ["", "There is no baseline, because torch is not installed."]
    try:
        result = output_of(
            "tpu_tests.speed.baseline", Path(folder) / "config.json", *["--cpu"] * is_cpu
        )
    except subprocess.CalledProcessError as error:
        return {}, ["", "There is no baseline:", "", *quoted(error.stderr)]
    return result, []


def share_of_bandwidth(step_ms, limits):
    return (
        f"A decode step of one request takes {step_ms:.2f} ms, so it reads its weights at "
        f"**{1000 / step_ms / limits['one_request']:.1%} of the memory bandwidth** "
        f"({limits['bandwidth'] / 1e9:.0f} GB/s a device, "
        + ("measured here)." if limits["is_measured"] else "the maker's figure).")
    )


def output_of(module, *arguments):
    command = [sys.executable, "-m", module, *arguments]
    return json.loads(subprocess.run(command, capture_output=True, text=True, check=True).stdout)
