"""Times the batch workload offline, over gRPC and over HTTP, taking turns.

Usage: compare_served.py [MODEL]. It needs the `serve` extra.
"""

import json
import random
import statistics
import subprocess
import sys

from local_server import local_server

from jax_engine import LLM
from jax_engine.serving.bench.measure import time_requests
from jax_engine.serving.bench.workloads import WORKLOADS

RUNS = 3


def bench(model: str, url: str) -> dict[str, float]:
    flags = [f"--server={url}", "--workload=batch", "--runs=1", "--json"]
    output = subprocess.check_output([sys.executable, "-m", "jax_engine", "bench", model, *flags])
    return json.loads(output)["results"][0]


def main() -> None:
    [model] = sys.argv[1:] or ["HuggingFaceTB/SmolLM2-360M-Instruct"]
    rng, rows = random.Random(0), {"offline": [], "grpc": [], "http": []}
    with LLM(model) as llm, local_server(model) as server:
        llm.warmup()
        for _ in range(RUNS):
            jobs = WORKLOADS["batch"](rng, llm.info.vocab_size)
            rows["offline"].append({"seconds": time_requests(llm, jobs)})
            for scheme, port in (("grpc", server.grpc_port), ("http", server.http_port)):
                rows[scheme].append(bench(model, f"{scheme}://127.0.0.1:{port}"))
    offline = statistics.median(run["seconds"] for run in rows["offline"])
    for name, runs in rows.items():
        keys = [key for key in runs[0] if key == "seconds" or key.endswith("_ms")]
        medians = {key: round(statistics.median(run[key] for run in runs), 2) for key in keys}
        print(f"{name}: {offline / medians['seconds']:.2f} of the offline speed; {medians}")
        print("  runs:", [round(run["seconds"], 2) for run in runs])


if __name__ == "__main__":
    main()
