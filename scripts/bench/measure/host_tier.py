"""Times chats of several turns that overflow the KV pool, with and without the host tier."""

import time

import numpy as np

from jax_engine import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATS, TURNS, FIRST, LATER, REPLY, BLOCK = 8, 6, 1000, 32, 16, 16
PARAMS = SamplingParams(temperature=0, max_tokens=REPLY, ignore_eos=True, logprobs=0)


def run(**options: float) -> tuple[float, float, list[object]]:
    """The seconds, the share of the reusable tokens that hit, and all the logprobs."""
    rng = np.random.default_rng(0)
    chats = rng.integers(99, 9999, (CHATS, FIRST)).tolist()
    hits, reusable, logprobs = 0, 0, []
    # One at a time, because the others in a batch change the last bits.
    with LLM(MODEL, max_model_len=2048, max_num_seqs=1, block_size=BLOCK, **options) as llm:
        llm.warmup()
        start = time.perf_counter()
        for turn in range(TURNS):
            prompts = [{"prompt_token_ids": ids} for ids in chats]
            for ids, result in zip(
                chats, llm.generate(prompts, PARAMS, use_tqdm=False), strict=True
            ):
                hits += result.num_cached_tokens
                reusable += (len(ids) - LATER - 1) * (turn > 0)
                logprobs.append(result.outputs[0].logprobs)
                ids.extend([*result.outputs[0].token_ids, *rng.integers(99, 9999, LATER).tolist()])
        return time.perf_counter() - start, hits / reusable, logprobs


small = {"kv_cache_memory_bytes": 2**26}  # Two of the chats.
*_, on_device = run(kv_cache_memory_bytes=2**29)
(off, off_hits, _), (on, on_hits, from_host) = run(**small), run(**small, kv_offloading_size=0.5)
print(f"off: {off:.1f} s, {off_hits:.1%} hit; on: {on:.1f} s, {on_hits:.1%} hit; {off / on:.2f}x")
print("bit-identical to a pool that holds them all:", from_host == on_device)
