"""Connects the parts of an engine, as a chain of values."""

import functools
import traceback
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import Mesh

from jax_engine.config.advice import require_fit
from jax_engine.config.engine_config import (
    TOWER_LEFT_OUT,
    EngineConfig,
    QuantizedModel,
    make_sampler,
    resolve_config,
)
from jax_engine.config.info import ModelInfo
from jax_engine.config.source import ModelSource
from jax_engine.console import notice, progress_bar
from jax_engine.distributed import agreement
from jax_engine.distributed.group import Group
from jax_engine.distributed.replay import Follower, Leader, Member, relay_to_followers
from jax_engine.distributed.startup import joined
from jax_engine.engine.core import EngineCore
from jax_engine.engine.group_weights import GroupWeightManager
from jax_engine.engine.invariance_check import check_invariance
from jax_engine.engine.lora_cache import LoraCache
from jax_engine.engine.weight_manager import WeightManager
from jax_engine.errors import InvalidInputError
from jax_engine.inputs.images import ImageReader
from jax_engine.inputs.prompts import PromptEncoder
from jax_engine.kv_cache.manager import KVCacheManager
from jax_engine.loaders.checkpoint import Contents, find_contents
from jax_engine.loaders.description import PROCESSOR_KEY
from jax_engine.loaders.placement.placer import Placer, reading_threads
from jax_engine.options import EngineOptions
from jax_engine.pallas_kernels.settings import own_settings
from jax_engine.platforms import plugins
from jax_engine.platforms.hardware import Hardware
from jax_engine.platforms.machine import Machine
from jax_engine.platforms.topology import Topology
from jax_engine.requests.generation.factory import GenerationFactory
from jax_engine.requests.pooling.factory import PoolingFactory
from jax_engine.runner import self_check
from jax_engine.runner.oom import OomGuard
from jax_engine.runner.runner import ModelRunner, free
from jax_engine.scheduler.lora_slots import LoraSlots
from jax_engine.scheduler.replicas import ReplicaSchedulers
from jax_engine.scheduler.scheduler import Scheduler


@dataclass(frozen=True)
class Components:
    """The objects of one engine."""

    model_info: ModelInfo
    prompts: PromptEncoder
    factory: GenerationFactory | PoolingFactory
    runner: ModelRunner
    weights: WeightManager | GroupWeightManager
    engine: EngineCore
    member: Member | None  # On several hosts.
    loras: LoraCache


def build(model: str, options: EngineOptions, mesh: Mesh | None) -> Components:
    backends = [each for each in plugins.accelerators(Machine()) if not plugins.is_excluded(each)]
    for backend in backends:  # Before JAX starts, which such a plugin may prevent.
        for fault in plugins.mismatches(backend):
            notice("; ".join(fault))
    with joined(options) as group, own_settings():
        if mesh is None and jax.default_backend() == "cpu":
            for backend in backends:
                notice("; ".join(plugins.why_unused(backend)))
        return _build(model, options, mesh, group)


def _build(
    model: str, options: EngineOptions, mesh: Mesh | None, group: Group | None
) -> Components:
    """Whatever is cheap to refuse comes before the weights are downloaded."""
    source = ModelSource(model, options)
    if mesh is None:
        devices = jax.local_devices() if group is None else jax.devices()
    elif group is None and mesh.is_multi_process:
        raise InvalidInputError("mesh has other hosts' devices: also give num_processes")
    else:
        devices = list(mesh.devices.flat)
    topology = Topology.of(options)
    mesh = topology.make_mesh(devices, in_order=mesh is not None)

    def resolve(model: QuantizedModel, hardware: Hardware | None = None) -> EngineConfig:
        if hardware is None:
            hardware = Hardware.of(devices, topology.num_devices)
            hardware = hardware if group is None else agreement.tightest_hardware(group, hardware)
        config = resolve_config(model, options, hardware)
        require_fit(config, source.description.config, options)
        return config

    if group is not None:
        agreement.agree_on_config(group, source.description.config)
    resolve(source.description)
    if not source.files.has_weights_here():
        source.generation_defaults()  # Loads the tokenizer.

    checkpoint = source.open_checkpoint()
    config, spec = resolve(checkpoint), checkpoint.spec
    faults = self_check.find_faults(config, mesh.local_devices[0])
    if group is not None:
        faults = {option: why for own in group.all_gather(faults) for option, why in own.items()}
    if faults:
        options = self_check.without_faulty_kernels(options, faults)
        config = resolve(checkpoint, config.hardware)
    contents = find_contents(config.model, checkpoint)
    if group is not None:
        agreement.agree_on_model(group, config, contents)
    if options.max_model_len is None and config.max_model_len < spec.usual_length:
        notice(
            f"max_model_len is lowered from {spec.usual_length} to {config.max_model_len}, which "
            "is what the KV pool holds; kv_cache_memory_bytes sets its size"
        )

    if spec.vision is not None and config.spec.vision is None:
        notice(_why_no_tower(options))

    # Importing transformers takes a second, which reading the weights can hide.
    with ThreadPoolExecutor(1, "jax-engine-tokenizer") as helper:
        text_side = helper.submit(_text_side, source, options, config)
        runner = _load(config, mesh, contents, text_side, show=source.shows_progress)
    source.remove_partial_files()
    info, prompts, factory = text_side.result()
    if options.batch_invariant and isinstance(factory, GenerationFactory):
        _verify_invariance(config, factory, runner)  # Every rank runs the same steps.
    if group is not None and group.is_leader:
        runner.relay = functools.partial(relay_to_followers, group)
    weights, member = WeightManager(source, options, runner), None
    if group is not None:
        group.all_gather(None)  # Every rank has loaded.
        member = (Leader if group.is_leader else Follower)(group, runner)
    # An encoder's keys depend on the tokens after them, so no prefix can be reused.
    caching = options.enable_prefix_caching and spec.is_causal
    engine = EngineCore(
        functools.partial(_new_scheduler, config, prefix_caching=caching),
        runner,
        num_layers=len(spec.layers),
        guard=own_settings if member is None else member.guard,
        check_ready=weights.check_ready,
    )
    shared = weights if member is None else GroupWeightManager(weights, member, engine)
    return Components(
        info, prompts, factory, runner, shared, engine, member, LoraCache(config, options)
    )


def _verify_invariance(
    config: EngineConfig, factory: GenerationFactory, runner: ModelRunner
) -> None:
    new_scheduler = functools.partial(_new_scheduler, config, prefix_caching=False)
    engine = EngineCore(new_scheduler, runner, num_layers=len(config.spec.layers))
    try:
        check_invariance(config, factory, engine)
    except BaseException:
        runner.close()
        raise


def _why_no_tower(options: EngineOptions) -> str:
    return (
        "batch_invariant leaves the vision tower out" if options.batch_invariant else TOWER_LEFT_OUT
    )


def _new_scheduler(config: EngineConfig, *, prefix_caching: bool) -> Scheduler | ReplicaSchedulers:
    lora = config.context.lora
    slots = LoraSlots(lora.slots, patience=config.scheduler.max_num_seqs) if lora else None
    replicas = [
        Scheduler(
            config.scheduler, KVCacheManager(config.cache, prefix_caching=prefix_caching), slots
        )
        for _ in range(config.topology.data)
    ]
    return replicas[0] if len(replicas) == 1 else ReplicaSchedulers(replicas)


def _text_side(
    source: ModelSource, options: EngineOptions, config: EngineConfig
) -> tuple[ModelInfo, PromptEncoder, GenerationFactory | PoolingFactory]:
    spec, defaults = config.spec, source.generation_defaults()
    info = source.model_info(defaults)
    prompts = PromptEncoder(
        source.tokenizer,
        spec.vocab_size,
        config.max_model_len,
        _image_reader(source, options, config),
    )
    if spec.pooler is not None:
        factory = PoolingFactory(prompts, spec.pooler, options.pooling, spec.hidden_size)
        return info, prompts, factory
    most = make_sampler(options, spec.vocab_size, config.platform).max_logprobs
    return info, prompts, GenerationFactory(prompts, defaults, max_logprobs=most, seed=options.seed)


def _image_reader(
    source: ModelSource, options: EngineOptions, config: EngineConfig
) -> ImageReader | str:
    """Or why there is none."""
    if (vision := config.spec.vision) is None:
        return source.why_no_images or _why_no_tower(options)
    step = config.scheduler.max_num_batched_tokens
    return ImageReader(vision.format, source.description.config[PROCESSOR_KEY], options, step)


def _load(
    config: EngineConfig,
    mesh: Mesh,
    contents: Contents,
    meanwhile: Future[Any],
    *,
    show: bool,
) -> ModelRunner:
    """If this fails, or `meanwhile` does, nothing stays allocated."""
    memory, oom = config.memory, OomGuard(config, mesh)
    total = (memory.weight_bytes + memory.offloaded_bytes) * len(mesh.local_devices)
    arrays: list[jax.Array] = []
    try:
        with (
            reading_threads() as threads,
            progress_bar("Loading", total, show=show, unit="B", unit_scale=True) as bar,
        ):
            placer, resident = Placer(contents, mesh, threads, bar.update), 0
            for param in jax.tree.leaves(config.model):
                if meanwhile.done():
                    meanwhile.result()
                with oom.weights(param, resident):
                    arrays.append(placer.place(param))
                resident += 0 if param.on_host else param.device_bytes
        meanwhile.result()
        return ModelRunner(config, mesh, arrays, show_progress=show)
    except BaseException as error:
        free(arrays)
        traceback.clear_frames(error.__traceback__)
        raise
