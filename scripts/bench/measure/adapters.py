"""Times the `batch` workload with eight adapters on every projection, against none."""

import random
import statistics
import sys
import time

import numpy as np

from jax_engine import LLM, LoRARequest, SamplingParams
from jax_engine.serving.bench.workloads import WORKLOADS

COUNT, RANK = 8, 16


def random_adapter(config: dict[str, int], seed: int) -> LoRARequest:
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    shapes = {f"self_attn.{x}": (keys if x in "kv" else hidden, hidden) for x in "qkvo"}
    shapes |= {"mlp.gate": (inner, hidden), "mlp.up": (inner, hidden), "mlp.down": (hidden, inner)}
    rng = np.random.default_rng(seed)
    tensors = {
        f"model.layers.{layer}.{module}_proj.lora_{part}.weight": rng.normal(0, 0.01, shape)
        for layer in range(config["num_hidden_layers"])
        for module, (outputs, inputs) in shapes.items()
        for part, shape in {"A": (RANK, inputs), "B": (outputs, RANK)}.items()
    }
    return LoRARequest(str(seed), seed + 1, lora_tensors=tensors, peft_config={"lora_alpha": RANK})


def run(llm: LLM, adapters: list[LoRARequest | None], seed: int) -> float:
    requests = WORKLOADS["batch"](random.Random(seed), llm.info.vocab_size)
    prompts = [{"prompt_token_ids": each.prompt} for each in requests]
    own = adapters * (len(requests) // len(adapters))
    start = time.perf_counter()
    llm.generate(prompts, SamplingParams(**requests[0].params), lora_request=own, use_tqdm=False)
    return time.perf_counter() - start


[model] = sys.argv[1:] or ["HuggingFaceTB/SmolLM2-360M-Instruct"]
plain, adapting = LLM(model), LLM(model, enable_lora=True, max_loras=COUNT, max_lora_rank=RANK)
adapters = [random_adapter(plain.model_info.config, seed) for seed in range(COUNT)]
for llm in (plain, adapting):
    llm.warmup()
began = time.perf_counter()
adapting.generate(
    ["a"] * COUNT, SamplingParams(max_tokens=1), lora_request=adapters, use_tqdm=False
)
print(f"An adapter's first use takes {(time.perf_counter() - began) / COUNT:.2f} s")
turns = [(run(plain, [None], seed), run(adapting, [*adapters], seed)) for seed in range(3)]
ratio = statistics.median(with_them / without for without, with_them in turns)
print(f"{turns[0][0]:.1f} s without adapters, and {ratio:.3f} times that with them")
