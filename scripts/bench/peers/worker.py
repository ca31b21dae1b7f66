"""Holds one engine, in that engine's environment, and times the jobs that it is sent.

Usage: worker.py ENGINE MODEL_FOLDER SETTING. Each line in is a JSON list of [prompt, params], and
each line out is a JSON object.
"""

import json
import os
import resource
import sys
import time
from collections.abc import Callable
from typing import Any

Jobs = list[tuple[list[int], dict[str, Any]]]
Generate = Callable[[Jobs], int]  # Returns how many tokens it made.


def with_vllm_interface(llm: Any, sampling_params: Any) -> Generate:
    def generate(jobs: Jobs) -> int:
        prompts = [{"prompt_token_ids": prompt} for prompt, _ in jobs]
        params = [sampling_params(**fields) for _, fields in jobs]
        results = llm.generate(prompts, params, use_tqdm=False)
        return sum(len(result.outputs[0].token_ids) for result in results)

    return generate


def load_jax_engine(model: str, setting: str) -> tuple[Generate, dict[str, Any]]:
    from jax_engine import LLM, SamplingParams

    llm = LLM(model, dtype="bfloat16", quantization=None if setting == "bfloat16" else setting)
    llm.warmup()
    return with_vllm_interface(llm, SamplingParams), {"version": llm.info.matmul_kernel}


def load_vllm(model: str, setting: str) -> tuple[Generate, dict[str, Any]]:
    import vllm

    llm = vllm.LLM(model, dtype=setting, max_model_len=8192, disable_log_stats=True)
    return with_vllm_interface(llm, vllm.SamplingParams), {"version": vllm.__version__}


def load_transformers(model: str, setting: str) -> tuple[Generate, dict[str, Any]]:
    import torch
    import transformers

    network = transformers.AutoModelForCausalLM.from_pretrained(
        model, dtype=getattr(torch, setting)
    )

    def generate(jobs: Jobs) -> int:
        ids, count = torch.tensor([prompt for prompt, _ in jobs]), jobs[0][1]["max_tokens"]
        out = network.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            do_sample=False,
            min_new_tokens=count,
            max_new_tokens=count,
        )
        return out.numel() - ids.numel()

    return generate, {"version": transformers.__version__}


def main() -> None:
    # The engines and their child processes log to standard output.
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    loaders = {"jax-engine": load_jax_engine, "vLLM": load_vllm, "transformers": load_transformers}
    generate, facts = loaders[sys.argv[1]](*sys.argv[2:])
    for line in sys.stdin:
        jobs = json.loads(line)
        start = time.perf_counter()
        tokens = generate(jobs)
        seconds = time.perf_counter() - start
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        print(
            json.dumps({"seconds": seconds, "tokens": tokens, "peak_bytes": peak, **facts}),
            file=replies,
        )


if __name__ == "__main__":
    main()
