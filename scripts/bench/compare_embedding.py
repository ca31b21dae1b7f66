"""Times the `embed` workload on jax-engine and sentence-transformers, which take turns.

.venvs/main/bin/python scripts/bench/compare_embedding.py [MODEL]
"""

import random
import statistics
import sys
import time
from collections.abc import Callable

import sentence_transformers
import torch

from jax_engine import LLM
from jax_engine.serving.bench.workloads import TEXT_COUNTS, texts

RUNS = 3


def seconds(embed: Callable[[list[str]], object], prompts: list[str]) -> float:
    time.sleep(1)  # The other engine's threads stop spinning.
    start = time.perf_counter()
    embed(prompts)
    return time.perf_counter() - start


def compare(model: str, dtype: str) -> None:
    peer = sentence_transformers.SentenceTransformer(model, device="cpu")
    llm, rng = LLM(model, dtype=dtype), random.Random(0)
    engines = [
        lambda batch: llm.embed(batch, truncate_prompt_tokens=-1, use_tqdm=False),
        peer.encode,
    ]
    llm.warmup()
    engines[0](trial := texts(rng, 100))
    # Each dtype runs twice, and the second time, which is warm, counts.
    trials = {x: seconds(peer.to(x).encode, trial) for x in (torch.float32, torch.bfloat16) * 2}
    peer.to(fastest := min(trials, key=trials.__getitem__))
    batches = (texts(rng, TEXT_COUNTS["embed"]) for _ in range(RUNS))
    turns = [[seconds(embed, prompts) for embed in engines] for prompts in batches]
    ours, theirs = map(statistics.median, zip(*turns, strict=True))
    print(f"| {dtype} | {ours:.2f} | {theirs:.2f} ({fastest}) | {theirs / ours:.2f} |", flush=True)


def main(model: str = "sentence-transformers/all-MiniLM-L6-v2") -> None:
    print("| dtype | jax-engine | sentence-transformers | Our speed over theirs |")
    print("|---|---|---|---|")
    for dtype in ("float32", "bfloat16"):
        compare(model, dtype)


if __name__ == "__main__":
    main(*sys.argv[1:])
