"""Prometheus metrics. The names are vLLM's, which GKE's gateway and autoscaler read."""

import itertools
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import prometheus_client as prometheus
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from jax_engine import PoolingRequestOutput, RequestOutput

if TYPE_CHECKING:
    from jax_engine import AsyncLLM

_SECONDS = [step * 10**power / 1000 for power in range(6) for step in (1, 2.5, 5, 7.5)]
_TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]


class Metrics(Collector):
    """The Prometheus registry, and the collector of the engine's gauges."""

    def __init__(self, model_name: str, adapters_in_use: Callable[[], list[str]]) -> None:
        self._adapters_in_use = adapters_in_use
        self.llm: AsyncLLM | None = None
        self.output_rate = self.hit_rate = 0.0  # Over the latest --log-stats-interval.
        self.labels = labels = {"model_name": model_name, "engine": "0"}
        self.registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        registry.register(self)

        def counter(name: str, meaning: str, *more_labels: str) -> prometheus.Counter:
            return prometheus.Counter(name, meaning, [*labels, *more_labels], registry=registry)

        def count(name: str, meaning: str) -> prometheus.Counter:
            return counter(f"vllm:{name}", meaning).labels(**labels)

        def histogram(name: str, meaning: str) -> prometheus.Histogram:
            buckets = _SECONDS if name.endswith("seconds") else _TOKENS
            family = prometheus.Histogram(
                f"vllm:{name}", meaning, labels, registry=registry, buckets=buckets
            )
            return family.labels(**labels)

        self.prompt_tokens = count("prompt_tokens", "Tokens in prompts")
        self.output_tokens = count("generation_tokens", "Tokens generated")
        self.cache_queries = count("prefix_cache_queries", "Tokens looked up in the prefix cache")
        self.cache_hits = count("prefix_cache_hits", "Tokens found in the prefix cache")
        self.first_token = histogram("time_to_first_token_seconds", "From arrival to a first token")
        self.between_tokens = histogram("inter_token_latency_seconds", "From a token to the next")
        self.per_output_token = histogram(
            "request_time_per_output_token_seconds", "A sample's mean time for a later token"
        )
        self.whole_request = histogram("e2e_request_latency_seconds", "From arrival to the end")
        self.prompt_length = histogram("request_prompt_tokens", "Tokens in a prompt")
        self.output_length = histogram("request_generation_tokens", "Tokens in a sample")
        self._finished = counter("vllm:request_success", "Sequences that ended", "finished_reason")
        self._errors = counter("jax_engine:request_errors", "Errors, by HTTP status", "status")

    def count_finish(self, reason: str) -> None:
        self._finished.labels(**self.labels, finished_reason=reason).inc()

    def count_error(self, status: int) -> None:
        self._errors.labels(**self.labels, status=str(int(status))).inc()

    def collect(self) -> Iterator[Metric]:
        if self.llm is None:
            return
        stats, labels = self.llm.stats, self.labels
        usage = stats.used_pages / stats.total_pages
        pool = {
            "block_size": str(self.llm.info.block_size),
            "num_gpu_blocks": str(stats.total_pages),
        }
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        for kind, name, meaning, value, own in (
            (gauge, "num_requests_running", "Sequences that run", stats.running, labels),
            (gauge, "num_requests_waiting", "Sequences in the queue", stats.waiting, labels),
            (gauge, "kv_cache_usage_perc", "The share of the KV pool in use", usage, labels),
            (gauge, "cache_config_info", "The KV pool's shape", 1, labels | pool),
            (counter, "num_preemptions", "Sequences sent back to wait", stats.preemptions, labels),
        ):
            family = kind(f"vllm:{name}", meaning, labels=list(own))
            family.add_metric(list(own.values()), value)
            yield family
        edges, counts = zip(*stats.queue_time_counts.items(), strict=True)
        buckets = [*zip(map(floatToGoString, edges), itertools.accumulate(counts), strict=True)]
        name, meaning = "vllm:request_queue_time_seconds", "From arrival to a first step"
        waits = HistogramMetricFamily(name, meaning, labels=list(labels))
        waits.add_metric(list(labels.values()), buckets, stats.queue_seconds)
        yield waits
        if slots := self.llm.info.max_loras:  # The gateway routes by the latest sample's labels.
            names = ["max_lora", "running_lora_adapters", "waiting_lora_adapters"]
            loras = GaugeMetricFamily("vllm:lora_requests_info", "Adapters in use", labels=names)
            loras.add_metric([str(slots), ",".join(self._adapters_in_use()), ""], time.time())
            yield loras
        if stats.accepted_tokens:
            yield from self._speculation(stats.drafts, stats.draft_tokens, stats.accepted_tokens)

    def _speculation(self, drafts: int, tokens: int, accepted: tuple[int, ...]) -> Iterator[Metric]:
        prefix, names, values = "vllm:spec_decode_num_", [*self.labels], [*self.labels.values()]
        for name, meaning, value in (
            ("drafts", "Times that a sequence had drafts", drafts),
            ("draft_tokens", "Tokens drafted", tokens),
            ("accepted_tokens", "Drafted tokens that were accepted", sum(accepted)),
        ):
            family = CounterMetricFamily(prefix + name, meaning, labels=names)
            family.add_metric(values, value)
            yield family
        name, meaning = f"{prefix}accepted_tokens_per_pos", "The same, by position in the draft"
        family = CounterMetricFamily(name, meaning, labels=[*names, "position"])
        for position, count in enumerate(accepted):
            family.add_metric([*values, str(position)], count)
        yield family


class Recorder:
    """Records one request's metrics as the engine delivers its outputs."""

    def __init__(self, metrics: Metrics, arrival: float) -> None:
        self._metrics, self._arrival = metrics, arrival
        self._begun: set[str] = set()
        # Each one's tokens, and the times of its first and its latest.
        self._samples: dict[tuple[str, int], tuple[int, float, float]] = {}

    def generated(self, output: RequestOutput) -> None:
        metrics, now = self._metrics, time.monotonic()
        for sample in output.outputs:
            key = output.request_id, sample.index
            tokens, first, latest = self._samples.get(key, (0, now, self._arrival))
            if sample.token_ids:
                if output.request_id not in self._begun:
                    self._begun.add(output.request_id)
                    self._count_prompt(output)
                (metrics.between_tokens if tokens else metrics.first_token).observe(now - latest)
                metrics.output_tokens.inc(len(sample.token_ids))
                tokens += len(sample.token_ids)
                self._samples[key] = tokens, first, now
            if sample.finish_reason is not None:
                metrics.count_finish(sample.finish_reason)
                metrics.output_length.observe(tokens)
                if tokens > 1:
                    metrics.per_output_token.observe((now - first) / (tokens - 1))
        if output.finished:
            metrics.whole_request.observe(now - self._arrival)

    def pooled(self, output: PoolingRequestOutput) -> None:
        self._count_prompt(output)
        self._metrics.count_finish("stop" if output.error is None else "error")
        self._metrics.whole_request.observe(time.monotonic() - self._arrival)

    def _count_prompt(self, output: RequestOutput | PoolingRequestOutput) -> None:
        metrics, tokens = self._metrics, len(output.prompt_token_ids)
        metrics.prompt_tokens.inc(tokens)
        metrics.prompt_length.observe(tokens)
        metrics.cache_queries.inc(tokens)
        metrics.cache_hits.inc(output.num_cached_tokens)
