"""Times `update_weights` on a real model, and reports how far resident memory rises. Linux only."""

import statistics
import time
from pathlib import Path

import jax
import jax.numpy as jnp
from safetensors.flax import load_file

from jax_engine import LLM
from jax_engine.loaders.hub.model_files import ModelFiles

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def peak_mib() -> float:
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def update(llm: LLM, source: object) -> tuple[float, float]:
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from what is resident.
    before, start = peak_mib(), time.perf_counter()
    llm.update_weights(source)
    return time.perf_counter() - start, peak_mib() - before


files = ModelFiles(MODEL)
arrays = jax.block_until_ready(
    jax.tree.map(jnp.array, load_file(*files.fetch(["model.safetensors"])))
)
print("| Source | First, s | Later, s | Largest rise, MiB |\n|---|---|---|---|")
with LLM(MODEL) as llm:
    for name, source in {"JAX arrays": arrays, "A folder": files.folder}.items():
        (first, *later), rises = zip(*(update(llm, source) for _ in range(4)), strict=True)
        print(f"| {name} | {first:.2f} | {statistics.median(later):.2f} | {max(rises):.0f} |")
