"""Times a single-token step of a mixture of experts, as their number grows at a fixed top-k."""

import json
import statistics
import tempfile
import time
from pathlib import Path

from jax_engine import LLM, SamplingParams

TOKENS = 128
CONFIG = {
    "architectures": ["MixtralForCausalLM"],
    "vocab_size": 4096,
    "hidden_size": 1024,
    "intermediate_size": 1024,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 512,
    "torch_dtype": "bfloat16",
}


def milliseconds_a_step(llm: LLM, seed: int) -> float:
    # Sampled tokens differ, and so do their experts.
    params = SamplingParams(seed=seed, max_tokens=TOKENS, ignore_eos=True)
    start = time.perf_counter()
    llm.generate({"prompt_token_ids": [seed]}, params, use_tqdm=False)
    return 1000 * (time.perf_counter() - start) / TOKENS


with tempfile.TemporaryDirectory() as folder:
    Path(folder, "config.json").write_text(json.dumps(CONFIG))
    options = {"load_format": "dummy", "skip_tokenizer_init": True}
    engines = {n: LLM(folder, hf_overrides={"num_local_experts": n}, **options) for n in (8, 64)}
turns = [[milliseconds_a_step(llm, seed) for llm in engines.values()] for seed in range(6)]
few, many = (statistics.median(times[1:]) for times in zip(*turns, strict=True))
print(f"8 experts: {few:.2f} ms; 64 experts: {many:.2f} ms; ratio {many / few:.2f}")
