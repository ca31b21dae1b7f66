"""Prints a model's perplexity under each way of quantizing its weights and its KV pool.

    .venvs/run/bin/python scripts/perplexity.py [MODEL]

The text is the start of Python's language reference, from `pydoc_data`. It differs a little from
one Python to the next, so its digest is printed too.
"""

import hashlib
import math
import sys
from pydoc_data.topics import topics

from jax_engine import LLM, SamplingParams

WINDOWS, WINDOW_TOKENS = 8, 1024
SETTINGS = [
    {},
    *({"quantization": method} for method in ("int8", "fp8", "int4")),
    *({"kv_cache_dtype": kind} for kind in ("int8", "fp8")),
]


def perplexity(llm: LLM, text: str) -> float:
    ids = llm.get_tokenizer().encode(text, verbose=False)[: WINDOWS * WINDOW_TOKENS]
    starts = range(0, len(ids), WINDOW_TOKENS)
    prompts = [{"prompt_token_ids": ids[start : start + WINDOW_TOKENS]} for start in starts]
    params = SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
    logprobs = [
        entry[token].logprob
        for result in llm.generate(prompts, params, use_tqdm=False)
        for token, entry in zip(
            result.prompt_token_ids[1:], result.prompt_logprobs[1:], strict=True
        )
    ]
    return math.exp(-sum(logprobs) / len(logprobs))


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


if __name__ == "__main__":
    main(*sys.argv[1:])
