"""Times two engines that share this machine's cores, against one that has them to itself."""

import multiprocessing
import statistics
import time

from jax_engine import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
TURNS = 3


def work(is_first: bool, barrier, times) -> None:
    llm = LLM(MODEL, enable_prefix_caching=False)
    llm.warmup()
    prompt = {"prompt_token_ids": list(range(100, 228))}
    params = SamplingParams(temperature=0, max_tokens=128, ignore_eos=True)
    for together in (False, True) * TURNS:
        barrier.wait()
        if is_first or together:
            start = time.perf_counter()
            llm.generate(prompt, params, use_tqdm=False)
            times.put((together, time.perf_counter() - start))


if __name__ == "__main__":
    context = multiprocessing.get_context("spawn")
    shared = context.Barrier(2), context.Queue()
    for first in (True, False):
        context.Process(target=work, args=(first, *shared)).start()
    runs = [shared[1].get(timeout=600) for _ in range(3 * TURNS)]
    alone, both = (statistics.median(s for kind, s in runs if kind == own) for own in (False, True))
    print(f"alone {alone:.2f} s; side by side {both:.2f} s each; together {2 * alone / both:.2f}x")
