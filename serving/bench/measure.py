"""Times workloads on a loaded engine."""

import random
import statistics
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from jax_engine import InvalidInputError, JaxEngineError, SamplingParams, TokensPrompt
from jax_engine.serving.bench.workloads import TEXT_COUNTS, BenchRequest, Workload, texts

if TYPE_CHECKING:
    from jax_engine import LLM

Row = dict[str, object]  # A row of the report.

PERCENTILES = (10, 50, 90, 99)


def time_requests(llm: "LLM", requests: list[BenchRequest]) -> float:
    """The wall time of one whole `generate` call."""
    arguments = _arguments(llm, requests)
    start = time.perf_counter()
    results = llm.generate(*arguments, use_tqdm=False)
    seconds = time.perf_counter() - start
    _require_success(result.outputs[0].error for result in results)
    return seconds


def throughput(llm: "LLM", workloads: dict[str, Workload], runs: int) -> list[Row]:
    """Workloads alternate, so that a slow spell of the machine affects them all."""
    rng, vocab = random.Random(0), llm.info.vocab_size
    samples = {name: workload(rng, vocab) for name, workload in workloads.items()}
    for requests in samples.values():
        _arguments(llm, requests)
    times: dict[str, list[float]] = {name: [] for name in workloads}
    for _ in range(runs):
        for name, workload in workloads.items():
            times[name].append(time_requests(llm, workload(rng, vocab)))
    return [throughput_row(name, requests, times[name]) for name, requests in samples.items()]


def throughput_row(name: str, requests: list[BenchRequest], runs: list[float]) -> Row:
    seconds = statistics.median(runs)
    tokens_in = sum(len(request.prompt) for request in requests)
    tokens_out = sum(request.params["max_tokens"] for request in requests)
    return {
        "workload": name,
        "requests": len(requests),
        "tokens_in": tokens_in,
        "tokens_out": tokens_out,
        "seconds": seconds,
        "output_tokens_per_s": tokens_out / seconds,
        "total_tokens_per_s": (tokens_in + tokens_out) / seconds,
        "runs": runs,
    }


def pooling_throughput(llm: "LLM", names: Iterable[str], runs: int) -> list[Row]:
    """The time includes tokenizing."""
    rng = random.Random(0)
    times: dict[str, list[float]] = {name: [] for name in names}
    tokens = dict.fromkeys(times, 0)
    for name in [*times] * runs:
        prompts = texts(rng, TEXT_COUNTS[name])
        start = time.perf_counter()
        results = llm.encode(prompts, truncate_prompt_tokens=-1, use_tqdm=False)
        times[name].append(time.perf_counter() - start)
        tokens[name] = sum(len(result.prompt_token_ids) for result in results)
        _require_success(result.error for result in results)
    return [
        {
            "workload": name,
            "requests": TEXT_COUNTS[name],
            "tokens_in": tokens[name],
            "seconds": statistics.median(seconds),
            "texts_per_s": TEXT_COUNTS[name] / statistics.median(seconds),
            "runs": seconds,
        }
        for name, seconds in times.items()
    ]


def latency(llm: "LLM", workload: Workload, runs: int) -> list[Row]:
    """Percentiles over every request of every run."""
    rng = random.Random(0)
    first: list[float] = []
    between: list[float] = []
    whole: list[float] = []
    for _ in range(runs):
        arguments = _arguments(llm, workload(rng, llm.info.vocab_size))
        latest: dict[str, float] = {}
        start = time.perf_counter()
        for result in llm.stream(*arguments):
            now = time.perf_counter()
            _require_success([result.outputs[0].error])
            gaps = between if result.request_id in latest else first
            gaps.append(now - latest.get(result.request_id, start))
            latest[result.request_id] = now
        whole += (end - start for end in latest.values())
    measures = {"first_token": first, "between_tokens": between, "request": whole}
    return [
        {
            "latency": name,
            "mean_ms": 1000 * statistics.fmean(values),
            **{f"p{p}_ms": 1000 * float(np.percentile(values, p)) for p in PERCENTILES},
        }
        for name, values in measures.items()
        if values
    ]


def require_room(requests: list[BenchRequest], max_model_len: int) -> None:
    longest = max(len(request.prompt) + request.params["max_tokens"] for request in requests)
    if longest > max_model_len:  # The output would be cut short, and the rate overstated.
        raise InvalidInputError(
            f"the workload needs {longest} tokens, but max_model_len is {max_model_len}"
        )


def _arguments(
    llm: "LLM", requests: list[BenchRequest]
) -> tuple[list[TokensPrompt], list[SamplingParams]]:
    require_room(requests, llm.max_model_len)
    prompts = [TokensPrompt(prompt_token_ids=request.prompt) for request in requests]
    return prompts, [SamplingParams(**request.params) for request in requests]


def _require_success(errors: Iterable[str | None]) -> None:
    for error in errors:
        if error is not None:
            raise JaxEngineError(f"a benchmark request failed: {error}")
