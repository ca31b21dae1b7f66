"""The benchmark's workloads. Prompts are random ids, fresh for each run."""

import random
from collections.abc import Callable
from typing import Any, NamedTuple


class BenchRequest(NamedTuple):
    """One request of a workload."""

    prompt: list[int]
    # SamplingParams fields, which vLLM takes too. End-of-text is always ignored.
    params: dict[str, Any]


# Takes the source of the ids, and the vocabulary's size.
Workload = Callable[[random.Random, int], list[BenchRequest]]
GREEDY = {"temperature": 0}


def uniform(requests: int, tokens_in: int, tokens_out: int, params: dict[str, Any]) -> Workload:
    fields = {**params, "max_tokens": tokens_out, "ignore_eos": True}
    return lambda rng, vocab: [
        BenchRequest(_ids(rng, vocab, tokens_in), fields) for _ in range(requests)
    ]


def _mixed(rng: random.Random, vocab: int) -> list[BenchRequest]:
    """48 requests of 16 to 768 tokens, every other one with a shared prefix of 256."""
    lengths = random.Random(0)  # The same in every run.
    shared = _ids(rng, vocab, 256)
    requests = []
    for index in range(48):
        prefix = shared if index % 2 else []
        prompt = prefix + _ids(rng, vocab, lengths.randint(16, 768 - len(prefix)))
        params = {"top_p": 0.9, "max_tokens": lengths.randint(8, 192), "ignore_eos": True}
        requests.append(BenchRequest(prompt, params))
    return requests


def _ids(rng: random.Random, vocab: int, count: int) -> list[int]:
    return rng.choices(range(vocab), k=count)


_PENALIZED = {
    "top_p": 0.9,
    "repetition_penalty": 1.1,
    "frequency_penalty": 0.1,
    "presence_penalty": 0.1,
}
WORKLOADS: dict[str, Workload] = {
    "single": uniform(1, 128, 128, GREEDY),
    "batch": uniform(32, 128, 128, GREEDY),
    "prefill": uniform(1, 2048, 1, GREEDY),
    "mixed": _mixed,
    "batch-sampled": uniform(32, 128, 128, _PENALIZED),
}

# For pooling models: how many texts each workload has.
TEXT_COUNTS = {"embed": 2000, "embed-large": 20_000}
_WORDS = (
    "the of and to in is that it was for on are as with his they at be this from have or by one "
    "river lighthouse keeper evening mathematics engine harbour northern quietly remembered "
    "population 1849 temperature unbelievable photosynthesis committee , ."
)


def texts(rng: random.Random, count: int) -> list[str]:
    """Of 4 to 200 words, evenly on a log scale. The lengths are the same in every run."""
    lengths, words = random.Random(0), _WORDS.split()
    return [" ".join(rng.choices(words, k=int(4 * 50 ** lengths.random()))) for _ in range(count)]
