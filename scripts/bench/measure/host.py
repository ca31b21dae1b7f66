"""Times the host's share of a step, with a device that answers at once. This bounds a TPU.

All is real but the calls of the compiled programs: scheduling, packing, detokenizing and outputs.
"""

import collections
import functools
import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np

from jax_engine import LLM, SamplingParams
from jax_engine.runner.compiler import ProgramTable
from jax_engine.scheduler.runner_interface import NO_FAULT

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REPLICAS = 8
jax.config.update("jax_num_cpu_devices", REPLICAS)
rng = np.random.default_rng(0)
FAULTS = jnp.full(REPLICAS * 256, NO_FAULT)
TOKENS = [jnp.asarray(rng.integers(99, 9999, REPLICAS * 256)) for _ in range(64)]


def fake_program(table, program):
    def run(weights, state, *inputs):
        if program.name == "forward":
            return state, (FAULTS, None)
        return state, (TOKENS[rng.integers(64)], None)

    return run


def engine(seqs: int, replicas: int = 1) -> LLM:
    # A TPU's defaults, with one layer so that the pool is small.
    sizes = {"max_num_seqs": seqs, "max_num_batched_tokens": 2048, "block_size": 128}
    sizes |= {"data_parallel_size": replicas, "kv_cache_memory_bytes": 2**28}
    return LLM(MODEL, load_format="dummy", hf_overrides={"num_hidden_layers": 1}, **sizes)


def seconds(llm: LLM, requests: int, tokens: int, *, stream: bool = False) -> float:
    prompts = [
        {"prompt_token_ids": ids} for ids in rng.integers(99, 9999, (requests, 128)).tolist()
    ]
    params = SamplingParams(max_tokens=tokens, ignore_eos=True, top_p=0.9)
    start = time.perf_counter()
    if stream:
        collections.deque(llm.stream(prompts, params), maxlen=0)
    else:
        llm.generate(prompts, params, use_tqdm=False)
    return time.perf_counter() - start


ProgramTable.__getitem__ = fake_program
for replicas, running, stream in [(1, 256, False), (8, 256, False), (1, 256, True)]:
    with engine(running, replicas) as llm:
        timed = functools.partial(seconds, llm, replicas * running, stream=stream)
        # The difference leaves the requests' arrival out.
        step = statistics.median((timed(544) - timed(32)) / 512 for _ in range(5))
        print(f"{replicas} x {running} running{', streamed' * stream}: {1000 * step:.2f} ms a step")
with engine(64) as llm:
    # A mean of ten, because Python's full collection falls on only some of the short calls.
    turns = [
        (statistics.mean(seconds(llm, 2000, 16) for _ in range(10)), seconds(llm, 20_000, 16))
        for _ in range(3)
    ]
few, many = map(statistics.median, zip(*turns, strict=True))
print(f"2,000 queued: {few:.2f} s; 20,000: {many:.2f} s; ratio {many / few:.1f}")
