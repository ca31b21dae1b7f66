"""Times a random model of Qwen3.5-0.8B's shape against transformers, and its recurrent layers."""

import copy
import random
import statistics
import tempfile
import time
from collections.abc import Callable

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from jax_engine import LLM, SamplingParams

CONFIG = {
    "model_type": "qwen3_5_text",
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}
# Its 18 recurrent layers, and the one attention layer that a model needs, made negligible.
RECURRENT = {
    "num_hidden_layers": 19,
    "layer_types": ["linear_attention"] * 18 + ["full_attention"],
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "vocab_size": 1024,
}
WORKLOADS = {"single": (128, 128), "prefill": (2048, 1)}  # Prompt and output tokens.
Generate = Callable[[list[int], int], object]


def ours(folder: str, **options: object) -> Generate:
    llm = LLM(folder, skip_tokenizer_init=True, max_model_len=8192, **options)
    llm.warmup()
    return lambda ids, count: llm.generate(
        {"prompt_token_ids": ids},
        SamplingParams(temperature=0, max_tokens=count, ignore_eos=True),
        use_tqdm=False,
    )


def theirs(network: torch.nn.Module) -> Generate:
    return lambda ids, count: network.generate(
        torch.tensor([ids]), do_sample=False, min_new_tokens=count, max_new_tokens=count
    )


def medians(runs: dict[str, tuple[Generate, int, int]]) -> dict[str, float]:
    """They take three turns each, with new prompts."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for turn in range(4):
        for name, (generate, prompt, output) in runs.items():
            ids, start = random.choices(range(1024), k=prompt if turn else 8), time.perf_counter()
            generate(ids, output if turn else 2)
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(own[1:]) for name, own in times.items()}


with tempfile.TemporaryDirectory() as folder:
    wide = AutoModelForCausalLM.from_config(AutoConfig.for_model(**CONFIG)).eval()
    narrow = copy.deepcopy(wide).to(torch.bfloat16)
    narrow.save_pretrained(folder)
    print(f"{narrow.num_parameters() / 1e9:.2f} billion parameters")
    engines = {"jax-engine": ours(folder), "bfloat16": theirs(narrow), "float32": theirs(wide)}
    recurrent = ours(folder, load_format="dummy", hf_overrides=RECURRENT)
for workload, sizes in WORKLOADS.items():
    own, *peers = (found := medians({n: (each, *sizes) for n, each in engines.items()})).values()
    figures = ", ".join(f"{name} {seconds:.2f} s" for name, seconds in found.items())
    print(f"{workload}: {figures}; {min(peers) / own:.2f} times transformers' better type")
short, long = medians({str(size): (recurrent, size, 1) for size in (800, 8000)}).values()
print(f"Recurrent layers: 800 tokens {short:.2f} s, 8,000 {long:.2f} s; ratio {long / short:.2f}")
