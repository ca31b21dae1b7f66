"""Times the compiling of every program as a model gets deeper, and their loading from the cache."""

import os
import statistics
import tempfile
import time

import jax

from jax_engine import LLM


def seconds(layers: int) -> float:
    jax.clear_caches()
    options = {"load_format": "dummy", "hf_overrides": {"num_hidden_layers": layers}}
    with LLM("HuggingFaceTB/SmolLM2-135M-Instruct", skip_tokenizer_init=True, **options) as llm:
        start = time.perf_counter()
        llm.warmup()
        return time.perf_counter() - start


turns = []
for _ in range(3):
    with tempfile.TemporaryDirectory() as os.environ["JAX_ENGINE_CACHE_DIR"]:
        turn = seconds(8)
    with tempfile.TemporaryDirectory() as os.environ["JAX_ENGINE_CACHE_DIR"]:
        turns.append((turn, seconds(80), seconds(80)))
shallow, deep, cached = map(statistics.median, zip(*turns, strict=True))
print(f"8 layers: {shallow:.2f} s; 80: {deep:.2f} s; ratio {deep / shallow:.2f}")
print(f"80 layers from the cache: {cached:.2f} s")
