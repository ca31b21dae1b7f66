"""Resolves options into an engine's kernels, sizes and programs. It needs no weights or devices."""

import functools
import itertools
from dataclasses import dataclass, replace
from typing import Protocol

import jax

from jax_engine.config import invariance
from jax_engine.config.speculation import with_speculation
from jax_engine.config.vision import image_programs, with_images
from jax_engine.errors import InvalidInputError
from jax_engine.kv_cache.config import KVCacheConfig
from jax_engine.memory.plan import MemoryPlan, plan_memory
from jax_engine.models_flax.context import BuildContext, Layouts, LoraConfig
from jax_engine.models_flax.decoder import Decoder
from jax_engine.models_flax.params.sharding import AllReduce
from jax_engine.models_flax.spec import ModelSpec
from jax_engine.options import EngineOptions
from jax_engine.pallas_kernels.matmul.quantization import Quantization
from jax_engine.pallas_kernels.numerics import ceil_div, round_up
from jax_engine.platforms import kernels
from jax_engine.platforms.chips import GIB
from jax_engine.platforms.hardware import Hardware
from jax_engine.platforms.platform import Platform, get_platform
from jax_engine.platforms.topology import Topology
from jax_engine.programs.batch import BatchFormat
from jax_engine.programs.forward import Forward
from jax_engine.programs.generation import GenerationPrograms
from jax_engine.programs.pooling import PoolingPrograms
from jax_engine.programs.sampling import Sample
from jax_engine.programs.speculation import DraftingPrograms
from jax_engine.programs.steps import ProgramSet
from jax_engine.programs.swapping import swap_programs
from jax_engine.sampling.sampler import Sampler
from jax_engine.scheduler.scheduler import SchedulerConfig

TOWER_LEFT_OUT = (
    "the vision tower is left out, because it would leave less room for text: lower max_model_len, "
    'or give limit_mm_per_prompt={"image": N}'
)
# The page table is sent with every step, so the default page size keeps it below this.
_PAGE_TABLE_BYTES = 512 * 2**10


class QuantizedModel(Protocol):
    """A `ModelDescription`, or a `Checkpoint`, whose tensors have the last word."""

    @property
    def spec(self) -> ModelSpec: ...

    def layout(self, module: str, /) -> Quantization | None: ...


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """Everything about an engine that follows from shapes alone."""

    hardware: Hardware
    platform: Platform
    topology: Topology
    context: BuildContext
    model: Decoder  # Of parameter specs.
    scheduler: SchedulerConfig
    cache: KVCacheConfig
    programs: ProgramSet
    memory: MemoryPlan
    problem: str | None  # Why it does not fit.
    optional_kernels: tuple[str, ...]  # Of "attention" and "matmul": those not asked for by name.

    @property
    def spec(self) -> ModelSpec:
        return self.model.spec

    @property
    def max_model_len(self) -> int:
        return self.cache.max_model_len

    @functools.cached_property
    def batch_format(self) -> BatchFormat:
        scheduler, programs = self.scheduler, self.programs.by_name.values()
        fields = (
            *self.spec.batch_fields,
            *dict.fromkeys(x for each in programs for x in each.batch_fields),
        )
        sample = self.programs.by_name.get(Sample.name)
        rows = sample.buckets[-1] if sample else scheduler.max_rows
        return BatchFormat(scheduler.max_num_seqs, self.cache, fields, rows)


def resolve_config(
    model: QuantizedModel, options: EngineOptions, hardware: Hardware
) -> EngineConfig:
    spec = model.spec
    if options.batch_invariant and not options.asks_for_images:
        spec = replace(spec, vision=None)
    config = _choose_cache(spec, model.layout, options, hardware)
    if spec.vision is not None and not options.asks_for_images:
        # A tower that no one has asked for must not keep any text from fitting.
        text_only = _choose_cache(replace(spec, vision=None), model.layout, options, hardware)
        if config.problem or config.max_model_len < text_only.max_model_len:
            return text_only
    return config


def _choose_cache(
    spec: ModelSpec, layouts: Layouts, options: EngineOptions, hardware: Hardware
) -> EngineConfig:
    slides = spec.is_causal and any(layer.window for layer in spec.layers)
    config = _resolve(spec, layouts, options, hardware, hybrid=False)
    if slides and not options.disable_hybrid_kv_cache_manager:
        # Its padding and its larger page tables pay only if a sequence then needs less memory.
        hybrid = _resolve(spec, layouts, options, hardware, hybrid=True)
        length = options.max_model_len or hybrid.max_model_len
        if hybrid.cache.bytes_for(length) < config.cache.bytes_for(length):
            return hybrid
    return config


def layer_bytes(model: Decoder) -> list[int]:
    """What each layer's weights take of a device."""
    sizes: dict[int, int] = {}
    for stack in model.stacks:
        total = sum(param.device_bytes for param in jax.tree.leaves(stack) if param.role == "model")
        sizes |= dict.fromkeys(stack.numbers, total // len(stack.numbers))
    return [sizes[number] for number in sorted(sizes)]


def make_sampler(options: EngineOptions, vocab_size: int, platform: Platform) -> Sampler:
    most = vocab_size if options.max_logprobs == -1 else min(options.max_logprobs, vocab_size)
    return Sampler(
        logprobs_mode=options.logprobs_mode,
        max_logprobs=most,
        cutoff=kernels.choose_cutoff(platform),
        # The sampler passes over its logits many times, so a CPU takes what its cache can hold.
        rows_at_once=4 if platform.is_cpu else None,
        skips_stages=platform.is_cpu,
    )


def _resolve(
    spec: ModelSpec, layouts: Layouts, options: EngineOptions, hardware: Hardware, *, hybrid: bool
) -> EngineConfig:
    platform = get_platform(hardware.platform)
    if options.batch_invariant:
        platform = invariance.platform_like(platform)
    if spec.pooler is not None:
        platform = kernels.platform_for_pooling(platform)
    topology = Topology.of(options)
    if options.enable_expert_parallel:
        _check_experts(spec, topology.num_devices)
    if options.enable_lora and spec.pooler is not None:
        raise InvalidInputError("enable_lora is for models that generate: `lora` merges an adapter")
    length = options.max_model_len or spec.usual_length
    scheduler = _scheduler_config(spec, options, platform, length)
    if spec.vision is not None:
        scheduler = with_images(scheduler, spec.vision, options, length)
    page_size = options.block_size or _page_size(platform, scheduler.max_num_seqs, length)
    dtype = kernels.choose_dtype(options.dtype, spec.checkpoint_dtype, platform)
    attention = kernels.choose_attention(options, dtype, page_size, spec.largest_head, hardware)
    if options.batch_invariant:
        attention = invariance.attention_like(attention, options.attention_backend)
    has_links = (topology.num_devices if options.enable_expert_parallel else topology.model) > 1
    context = BuildContext(
        tp_size=topology.model,
        dp_size=topology.data,
        matmul=kernels.choose_matmul(options, dtype, hardware),
        attention=attention,
        delta_net=kernels.choose_delta_net(attention),
        layouts=layouts,
        expert_parallel=options.enable_expert_parallel,
        hybrid_kv_cache=hybrid,
        # Rounding the partial sums pays only where they cross a link.
        all_reduce=AllReduce(
            dtype.name if has_links and not platform.is_cpu else "float32", options.batch_invariant
        ),
        nests_loops=platform.nests_loops,
        lora=LoraConfig(options.max_loras, options.max_lora_rank) if options.enable_lora else None,
    )
    model = Decoder(spec, context)
    if options.batch_invariant:
        invariance.check_suits(spec, options, has_states=model.cache_layout.has_states)
    if options.cpu_offload_gb:
        # Whole layers go, in order, until the amount is reached.
        before = itertools.accumulate(layer_bytes(model)[:-1], initial=0)
        count = sum(total < options.cpu_offload_gb * GIB for total in before)
        context = replace(context, offloaded_layers=count)
        model = Decoder(spec, context)
    if options.speculative_config:
        scheduler = with_speculation(scheduler, options.speculative_config, model, platform)
    programs = _programs(spec, context, scheduler, options, platform)
    if spec.vision is not None:
        programs.add_images(
            image_programs(programs.forward, spec.vision, scheduler, platform, length)
        )
    if options.kv_offloading_size:
        if not (options.enable_prefix_caching and spec.is_causal):
            raise InvalidInputError("kv_offloading_size needs prefix caching, and a causal model")
        programs.add(swap_programs(model.cache_layout))
    largest = _largest_cache(model, scheduler, page_size, length)
    memory, cache, problem = plan_memory(model, context, programs, largest, options, hardware)
    if context.attention.name == "tpu" and problem is None:
        from jax_engine.platforms.pallas import tpu_page_table_problem

        problem = tpu_page_table_problem(
            scheduler.max_num_seqs, cache.blocks_for(cache.max_model_len)
        )
    backends = {"attention": options.attention_backend, "matmul": options.matmul_backend}
    return EngineConfig(
        hardware=hardware,
        platform=platform,
        topology=topology,
        context=context,
        model=model,
        scheduler=scheduler,
        cache=cache,
        programs=programs,
        memory=memory,
        problem=problem,
        optional_kernels=tuple(name for name, asked in backends.items() if asked == "auto"),
    )


def _check_experts(spec: ModelSpec, devices: int) -> None:
    counts = {layer.moe.num_experts for layer in spec.layers if layer.moe}
    if not counts:
        raise InvalidInputError("enable_expert_parallel needs a mixture of experts")
    if uneven := [count for count in counts if count % devices]:
        raise InvalidInputError(
            f"enable_expert_parallel cannot deal {uneven[0]} experts evenly to {devices} devices"
        )


def _scheduler_config(
    spec: ModelSpec, options: EngineOptions, platform: Platform, length: int
) -> SchedulerConfig:
    if length > spec.max_positions:
        raise InvalidInputError(
            f"max_model_len is {length}, but the model's max_position_embeddings is "
            f"{spec.max_positions}; hf_overrides can raise that"
        )
    seqs = options.max_num_seqs or platform.max_num_seqs
    tokens = options.max_num_batched_tokens or max(platform.max_num_batched_tokens, seqs)
    if not spec.is_causal and tokens < length:
        if options.max_num_batched_tokens is not None:
            raise InvalidInputError(
                f"an encoder takes each text in one step, so max_num_batched_tokens ({tokens}) "
                f"must be at least max_model_len ({length})"
            )
        tokens = length
    return SchedulerConfig(
        max_num_seqs=min(seqs, tokens),
        max_num_batched_tokens=tokens,
        chunked_prefill=spec.is_causal,
    )


def _page_size(platform: Platform, seqs: int, length: int) -> int:
    size = platform.min_page_size
    while size < length and 4 * seqs * ceil_div(length, size) > _PAGE_TABLE_BYTES:
        size *= 2
    return size


def _largest_cache(
    model: Decoder, scheduler: SchedulerConfig, page_size: int, length: int
) -> KVCacheConfig:
    """With pages for every sequence at full length, which is all that can be used."""
    seqs, tokens = scheduler.max_num_seqs, scheduler.max_num_batched_tokens
    cache = KVCacheConfig(
        page_size=page_size,
        max_model_len=length,
        max_num_batched_tokens=tokens,
        groups=model.cache_layout.groups,
        num_pages=(),
        page_bytes=model.cache_layout.page_bytes,
        recompute_lengths=tuple(rope.switch for rope in model.spec.ropes if rope.switch),
        has_states=model.cache_layout.has_states,
    )
    pages = [seqs * count for count in cache.pages_for(length)]
    if not model.spec.is_causal:  # It needs pages only for the two steps in flight.
        pages = [min(count, seqs + 2 * cache.blocks_for(tokens)) for count in pages]
    return replace(cache, num_pages=tuple(pages))


def _programs(
    spec: ModelSpec,
    context: BuildContext,
    scheduler: SchedulerConfig,
    options: EngineOptions,
    platform: Platform,
) -> ProgramSet:
    def buckets(largest: int) -> tuple[int, ...]:
        usual = kernels.choose_buckets(context.matmul, platform, largest)
        return invariance.buckets_among(usual, context.matmul) if options.batch_invariant else usual

    forward = Forward(
        buckets=buckets(scheduler.max_num_batched_tokens),
        slots=scheduler.max_num_seqs,
        hidden_size=spec.hidden_size,
        debug_nans=options.debug_nans,
        most_drafts=scheduler.most_drafts,
        taps=(*(spec.drafter.taps if spec.drafter else ()), *_kept_layers(spec, options)),
        has_adapters=context.lora is not None,
        has_mrope=spec.vision is not None and spec.vision.format.has_mrope,
        skips_unread=platform.is_cpu and not (spec.pooler or spec.drafter),
    )
    if spec.pooler is not None:
        pooling = options.pooling.seq_pooling_type or spec.pooler.sequence_pooling
        return PoolingPrograms(forward, pooling or "LAST")
    rows = round_up(scheduler.max_rows, invariance.MIN_ROWS if options.batch_invariant else 1)
    sample = Sample(
        buckets=buckets(rows),
        sampler=make_sampler(options, spec.vocab_size, platform),
        vocab_size=spec.vocab_size,
        slots=forward.slots,
        replicas=context.dp_size,
        most_drafts=scheduler.most_drafts,
    )
    head_rows = rows if options.batch_invariant and len(forward.buckets) == 1 else None
    if spec.drafter is None:
        return GenerationPrograms(forward, sample, head_rows)
    seqs = buckets(max(1, min(forward.slots, scheduler.max_rows // 2)))
    return DraftingPrograms(forward, sample, head_rows, seqs, spec.drafter)


def _kept_layers(spec: ModelSpec, options: EngineOptions) -> list[int]:
    """Those of hidden_state_layers but the last, which every step leaves."""
    count, given = len(spec.layers), options.hidden_state_layers or []
    if given and spec.pooler is not None:
        raise InvalidInputError("hidden_state_layers is for models that generate")
    if wrong := [each for each in given if not -count - 1 <= each <= count]:
        raise InvalidInputError(f"hidden_state_layers has {wrong[0]}, and there are {count} layers")
    return sorted({each % (count + 1) for each in given} - {count})
