"""Times three workloads with batch_invariant, against without it."""

import random
import statistics
import sys
import time

from jax_engine import LLM, SamplingParams
from jax_engine.serving.bench.workloads import WORKLOADS


def seconds(llm: LLM, workload: str, seed: int) -> float:
    requests = WORKLOADS[workload](random.Random(seed), llm.info.vocab_size)
    prompts = [{"prompt_token_ids": each.prompt} for each in requests]
    start = time.perf_counter()
    llm.generate(prompts, SamplingParams(**requests[0].params), use_tqdm=False)
    return time.perf_counter() - start


[model] = sys.argv[1:] or ["HuggingFaceTB/SmolLM2-135M-Instruct"]
engines = LLM(model), LLM(model, batch_invariant=True)
for llm in engines:
    llm.warmup()
for workload in ("single", "prefill", "batch"):
    turns = [[seconds(llm, workload, seed) for llm in engines] for seed in range(3)]
    plain, invariant = map(statistics.median, zip(*turns, strict=True))
    print(f"| `{workload}` | {plain:.2f} | {invariant:.2f} | {invariant / plain - 1:+.1%} |")
