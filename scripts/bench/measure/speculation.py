"""Times speculation against the same model without it, in turns."""

import argparse
import inspect
import json
import statistics
import tempfile
import textwrap
import time
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import snapshot_download
from safetensors.flax import load_file, save_file

from jax_engine import LLM, SamplingParams

EDIT = "Copy this function exactly, but rename the variable `margin` to `common`.\n\n"
EDIT += f"```python\n{inspect.getsource(textwrap.dedent)}```"
STORY = "Write a story about a lighthouse."
CODE = "Write a Python function that merges two sorted lists, with a docstring and an example."
LOOKUP = {"method": "ngram", "num_speculative_tokens": 4}
Case = tuple[list[str], SamplingParams]


def cases(tokens: int) -> dict[str, Case]:
    greedy = SamplingParams(temperature=0, max_tokens=tokens)
    return {
        "copy and edit": ([EDIT], SamplingParams(temperature=0, max_tokens=200)),
        "code": ([CODE], greedy),
        "a story": ([STORY], greedy),
        "a sampled story": ([STORY], SamplingParams(temperature=0.7, seed=0, max_tokens=tokens)),
        "32 stories": (
            [f"Write story {number} about a lighthouse." for number in range(32)],
            SamplingParams(temperature=0, max_tokens=tokens // 4, ignore_eos=True),
        ),
    }


def useless_copy(model: str, folder: Path) -> Path:
    """With its vocabulary in another order, it costs the same and is never right."""
    source = Path(snapshot_download(model, allow_patterns=["config.json", "model.safetensors"]))
    tensors, table = load_file(source / "model.safetensors"), "model.embed_tokens.weight"
    tensors[table] = tensors[table][np.random.default_rng(0).permutation(len(tensors[table]))]
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text((source / "config.json").read_text())
    return folder


def run(llm: LLM, prompts: list[str], params: SamplingParams) -> tuple[float, list[list[int]]]:
    llm.reset_prefix_cache()
    start = time.perf_counter()
    results = llm.chat([[{"role": "user", "content": x}] for x in prompts], params, use_tqdm=False)
    return time.perf_counter() - start, [result.outputs[0].token_ids for result in results]


def counts_of(llm: LLM) -> np.ndarray:
    with llm._driver.turn() as core:
        counts = core.scheduler.speculator.counts
    return np.array([counts.draft_tokens, sum(counts.accepted)])


def compare(plain: LLM, name: str, config: dict[str, Any], chosen: dict[str, Case]) -> None:
    with LLM(arguments.model, speculative_config=config, **arguments.options) as llm:
        llm.warmup()
        for case, (prompts, params) in chosen.items():
            before = counts_of(llm)
            turns = [[run(x, prompts, params) for x in (plain, llm)] for _ in range(arguments.runs)]
            drafted, accepted = (counts_of(llm) - before) // arguments.runs
            ratio = statistics.median(without[0] / drafting[0] for without, drafting in turns)
            (seconds, tokens), (_, others) = turns[0]
            speed = sum(map(len, tokens)) / seconds
            cells = name, case, tokens == others, f"{accepted} of {drafted}", f"{speed:.1f}"
            print("|", " | ".join(map(str, cells)), f"| {ratio:.2f} |", flush=True)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
parser.add_argument("--drafter", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--tokens", type=int, default=96)
parser.add_argument("--runs", type=int, default=3)
parser.add_argument("--options", type=json.loads, default={"max_model_len": 1024})
parser.add_argument("--only", nargs="+", default=["lookup", "draft", "useless"])
arguments = parser.parse_args()
every = cases(arguments.tokens)
print("| Drafter | Prompt | Same | Accepted | Tokens/s without | Ratio |\n" + "|---" * 6 + "|")
with LLM(arguments.model, **arguments.options) as plain, tempfile.TemporaryDirectory() as scratch:
    plain.warmup()
    if "lookup" in arguments.only:
        compare(plain, "Prompt lookup", LOOKUP, {x: every[x] for x in ("copy and edit", "a story")})
    draft = {"model": arguments.drafter, "num_speculative_tokens": 4}
    if "draft" in arguments.only:
        compare(plain, "Draft model", draft, {x: every[x] for x in list(every)[1:]})
    if "useless" in arguments.only:
        useless = draft | {"model": useless_copy(arguments.drafter, Path(scratch))}
        compare(plain, "A useless one", useless, {"a story": every["a story"]})
