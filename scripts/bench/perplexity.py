"""Prints a model's perplexity under each way of quantizing its weights and its KV pool.

    .venvs/run/bin/python scripts/bench/perplexity.py [MODEL]

The text is the start of Python's language reference, from `pydoc_data`. It differs a little from
one Python to the next, so its digest is printed too. As in llama.cpp, the second half of each
window is scored, and its figures follow ours if scripts/compare has built it.
"""

import hashlib
import math
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from peers.engines import CORES, gguf_of, local_folder

from jax_engine import LLM

WINDOWS, WINDOW_TOKENS = 8, 1024
ENVS = Path(__file__).parents[2] / ".venvs"
SETTINGS = [
    {},
    *({"quantization": method} for method in ("int8", "int8_full", "fp8", "int4", "int4_mixed")),
    *({"kv_cache_dtype": kind} for kind in ("int8", "fp8")),
]


def perplexity(llm: LLM, text: str) -> float:
    ids = llm.get_tokenizer().encode(text, verbose=False)[: WINDOWS * WINDOW_TOKENS]
    starts = range(0, len(ids), WINDOW_TOKENS)
    prompts = [{"prompt_token_ids": ids[start : start + WINDOW_TOKENS]} for start in starts]
    results = llm.forward(prompts, start=WINDOW_TOKENS // 2, use_tqdm=False)
    return math.exp(-np.concatenate([each.logprobs for each in results]).mean(dtype=float))


def llama_cpp_perplexity(gguf: Path, text: str) -> float:
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
        print(text, file=file, flush=True)
        command = [ENVS / "llama.cpp/build/bin/llama-perplexity", "-m", gguf, "-f", file.name]
        command += ["--no-escape", "-c", WINDOW_TOKENS, "--chunks", WINDOWS, "-t", len(CORES)]
        output = subprocess.check_output(list(map(str, command)), stderr=subprocess.STDOUT)
    return float(re.findall(rb"PPL = ([\d.]+)", output)[-1])


def main(model: str = "HuggingFaceTB/SmolLM2-360M-Instruct") -> None:
    text = " ".join("".join(topics[name] for name in sorted(topics)).split())[:50_000]
    print(f"Python {sys.version.split()[0]}, text {hashlib.sha256(text.encode()).hexdigest()[:12]}")
    print("| Options | Perplexity | Change | Weights, MiB | KV bytes for each token |")
    print("|---|---|---|---|---|")
    plain = None
    for options in SETTINGS:
        with LLM(model, dtype="bfloat16", **options) as llm:
            value, plan = perplexity(llm, text), llm.memory_plan
        plain = plain or value
        name = ", ".join(f"`{key}={each!r}`" for key, each in options.items()) or "bfloat16"
        sizes = f"{plan.weight_bytes / 2**20:.0f} | {plan.kv_pool_bytes // plan.kv_pool_tokens:,}"
        print(f"| {name} | {value:.3f} | {value / plain - 1:+.2%} | {sizes} |", flush=True)
    if (ENVS / "llama.cpp/stamp").exists():
        plain = None
        for name in ("BF16", "Q8_0", "Q4_0"):
            gguf = gguf_of(ENVS, local_folder(model), name, subprocess.DEVNULL)
            value, size = llama_cpp_perplexity(gguf, text), gguf.stat().st_size / 2**20
            plain = plain or value
            print(f"| llama.cpp {name} | {value:.3f} | {value / plain - 1:+.2%} | {size:.0f} | |")


if __name__ == "__main__":
    main(*sys.argv[1:])
