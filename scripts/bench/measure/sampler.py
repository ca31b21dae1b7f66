"""Times the sampler alone, from logits to tokens, on JAX's default device."""

import statistics
import time
from collections.abc import Callable

import jax
import numpy as np

from jax_engine import EngineOptions
from jax_engine.config.engine_config import make_sampler
from jax_engine.platforms.platform import get_platform
from jax_engine.sampling.metadata import SamplingMetadata, row_views

VOCAB = 151_936
ROW_COUNTS = (1, 32)
GREEDY = {"top_p": 1.0, "repetition_penalty": 1.0}
RANDOM = {**GREEDY, "temperature": 1.0}
PENALTIES = {"uses_slot_tables": 1, "repetition_penalty": 1.1, "frequency_penalty": 0.1}
SETTINGS = {
    "greedy": GREEDY,
    "temperature": RANDOM,
    "top-k 50": {**RANDOM, "top_k": 50},
    "top-p 0.9": {**RANDOM, "top_p": 0.9},
    "top-p 0.9 and penalties": {**RANDOM, "top_p": 0.9, **PENALTIES},
}


def milliseconds(sample: Callable[..., object], count: int, fields: dict[str, float]) -> float:
    rows = row_views(np.zeros((len(SamplingMetadata._fields), count), np.int32))
    rows.slots[:] = np.arange(count)
    for name, value in fields.items():
        getattr(rows, name)[:] = value
    logits = 3 * np.random.default_rng(0).standard_normal((count, VOCAB), np.float32)
    masks = np.zeros((2, count, VOCAB // 32), np.uint32)
    tables = np.ones((count, VOCAB), np.int32), np.ones((count, VOCAB), np.float32)
    arguments = jax.device_put((logits, rows, masks, *tables))
    times = []
    for _ in range(51):
        start = time.perf_counter()
        jax.block_until_ready(sample(*arguments))
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times[1:])


def main() -> None:
    platform = get_platform(jax.default_backend())
    sample = jax.jit(make_sampler(EngineOptions(), VOCAB, platform).sample)
    print(f"Median milliseconds on {jax.devices()[0].device_kind}, for {VOCAB:,} tokens.\n")
    print("| Rows |", " | ".join(SETTINGS), "|")
    print("|---" * (len(SETTINGS) + 1) + "|")
    for count in ROW_COUNTS:
        cells = (f"{milliseconds(sample, count, fields):.1f}" for fields in SETTINGS.values())
        print(f"| {count} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
