"""Times prompt lookup on a copy-and-edit prompt, and where nothing matches."""

import inspect
import statistics
import sys
import textwrap
import time

from jax_engine import LLM, SamplingParams

EDIT = (
    "Copy this function exactly, but rename the variable `margin` to `common`.\n\n```python\n{}```"
)
CASES = {
    "copy and edit": (
        EDIT.format(inspect.getsource(textwrap.dedent)),
        SamplingParams(temperature=0, max_tokens=200),
    ),
    "a story": (
        "Write a story about a lighthouse.",
        SamplingParams(temperature=0, max_tokens=200),
    ),
    # The penalty keeps any token from coming twice.
    "no match": (
        "Write a story about a lighthouse.",
        SamplingParams(temperature=0, max_tokens=200, repetition_penalty=50, ignore_eos=True),
    ),
}


def run(llm: LLM, prompt: str, params: SamplingParams) -> tuple[float, list[int]]:
    llm.reset_prefix_cache()
    start = time.perf_counter()
    [result] = llm.chat([{"role": "user", "content": prompt}], params, use_tqdm=False)
    return time.perf_counter() - start, result.outputs[0].token_ids


[model] = sys.argv[1:] or ["HuggingFaceTB/SmolLM2-360M-Instruct"]
engines = (
    LLM(model),
    LLM(model, speculative_config={"method": "ngram", "num_speculative_tokens": 4}),
)
for each in engines:
    each.warmup()
print("| Prompt | Tokens | Same | Without | With | Ratio |\n" + "|---" * 6 + "|")
for name, case in CASES.items():
    turns = [[run(each, *case) for each in engines] for _ in range(3)]
    plain, drafting = (statistics.median(turn[i][0] for turn in turns) for i in (0, 1))
    (_, tokens), (_, others) = turns[0]
    cells = name, len(tokens), tokens == others, f"{plain:.2f}", f"{drafting:.2f}"
    print("|", " | ".join(map(str, cells)), f"| {plain / drafting:.2f} |")
