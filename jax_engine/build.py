"""Connects the parts of an engine, as a chain of values."""

import functools
import traceback
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import Mesh

from jax_engine import plugins
from jax_engine.console import notice, progress_bar
from jax_engine.device import self_check
from jax_engine.device.blueprint import Blueprint, draw_up
from jax_engine.device.exhaustion import Stages
from jax_engine.device.hardware import Hardware
from jax_engine.device.runner import DeviceRunner, free
from jax_engine.engine import Engine
from jax_engine.errors import InvalidInputError
from jax_engine.generating.factory import GenerationFactory
from jax_engine.hosts import agreement
from jax_engine.hosts.group import Group
from jax_engine.hosts.replay import Follower, Leader, Member
from jax_engine.hosts.startup import joined
from jax_engine.info import ModelInfo
from jax_engine.loaders.checkpoint import Contents, find_contents
from jax_engine.loaders.placement import Placer, reading_threads
from jax_engine.machine import Machine
from jax_engine.options import EngineOptions
from jax_engine.pallas_kernels.settings import own_settings
from jax_engine.pooling.factory import PoolingFactory
from jax_engine.scheduling.prompt_lookup import PromptLookup
from jax_engine.scheduling.scheduler import Scheduler
from jax_engine.source import ModelSource
from jax_engine.text.prompts import PromptEncoder
from jax_engine.weight_keeper import WeightKeeper


@dataclass(frozen=True)
class Built:
    blueprint: Blueprint
    model_info: ModelInfo
    prompts: PromptEncoder
    factory: GenerationFactory | PoolingFactory
    runner: DeviceRunner
    keeper: WeightKeeper
    engine: Engine
    member: Member | None  # On several hosts.


def build(model: str, options: EngineOptions, mesh: Mesh | None) -> Built:
    backends = [each for each in plugins.accelerators(Machine()) if not plugins.is_excluded(each)]
    for backend in backends:  # Before JAX starts, which such a plugin may prevent.
        for fault in plugins.mismatches(backend):
            notice("; ".join(fault))
    with joined(options) as group, own_settings():
        if mesh is None and jax.default_backend() == "cpu":
            for backend in backends:
                notice("; ".join(plugins.why_unused(backend)))
        return _build(model, options, mesh, group)


def _build(model: str, options: EngineOptions, mesh: Mesh | None, group: Group | None) -> Built:
    """Whatever is cheap to refuse comes before the weights are downloaded."""
    source = ModelSource(model, options)
    if mesh is None:
        devices = jax.local_devices() if group is None else jax.devices()
    elif group is None and mesh.is_multi_process:
        raise InvalidInputError("mesh has other hosts' devices: also give num_processes")
    else:
        devices = list(mesh.devices.flat)
    draw = functools.partial(
        draw_up, source.description, devices=devices, in_order=mesh is not None
    )

    def hardware() -> Hardware:
        own = Hardware.of(devices, options.tensor_parallel_size)
        return own if group is None else agreement.tightest_hardware(group, own)

    if group is not None:
        agreement.agree_on_config(group, source.description.config)
    draw(options, hardware=hardware())
    if options.speculative_config and source.description.spec.pooler:
        raise InvalidInputError(
            "speculative_config is for models that generate, and this one pools"
        )
    if not source.files.has_weights_here():
        source.generation_defaults()  # Loads the tokenizer.

    checkpoint = source.open_checkpoint()
    spec = checkpoint.spec
    blueprint = draw(options, checkpoint=checkpoint, hardware=hardware())
    faults = self_check.find_faults(blueprint)
    if group is not None:
        faults = {option: why for own in group.share(faults) for option, why in own.items()}
    if faults:
        options = self_check.without_faulty_kernels(options, faults)
        blueprint = draw(options, checkpoint=checkpoint, hardware=blueprint.hardware)
    limits, programs = blueprint.limits, blueprint.programs
    contents = find_contents(programs.model, checkpoint)
    if group is not None:
        agreement.agree_on_model(group, blueprint, contents)
    if options.max_model_len is None and limits.max_model_len < spec.usual_length:
        notice(
            f"max_model_len is lowered from {spec.usual_length} to {limits.max_model_len}, which "
            "is what the KV pool holds; kv_cache_memory_bytes sets its size"
        )
    # Importing transformers takes a second, which reading the weights can hide.
    with ThreadPoolExecutor(1, "jax-engine-tokenizer") as helper:
        text_side = helper.submit(_text_side, source, options, blueprint)
        runner = _load(blueprint, contents, text_side, show_progress=source.shows_progress)
    lookup = PromptLookup.of(options.speculative_config) if options.speculative_config else None
    scheduler = Scheduler(limits, prefix_caching=options.enable_prefix_caching, lookup=lookup)
    engine = Engine(scheduler, runner, spec.num_layers)
    keeper, member = WeightKeeper(source, options, runner), None
    engine.guard, engine.check_ready = own_settings, keeper.check_ready
    if group is not None:
        group.share(None)  # Every rank has loaded.
        member = (Leader if group.is_leader else Follower)(group, runner)
        engine.guard = member.guard
    return Built(blueprint, *text_side.result(), runner, keeper, engine, member)


def _text_side(
    source: ModelSource, options: EngineOptions, blueprint: Blueprint
) -> tuple[ModelInfo, PromptEncoder, GenerationFactory | PoolingFactory]:
    spec, defaults = blueprint.parts.spec, source.generation_defaults()
    info = source.model_info(defaults)
    prompts = PromptEncoder(source.tokenizer, spec.vocab_size, blueprint.limits.max_model_len)
    if spec.pooler is not None:
        return (
            info,
            prompts,
            PoolingFactory(prompts, spec.pooler, options.pooling, spec.hidden_size),
        )
    most = blueprint.programs.functions.sampler.max_logprobs
    return info, prompts, GenerationFactory(prompts, defaults, max_logprobs=most, seed=options.seed)


def _load(
    blueprint: Blueprint, contents: Contents, meanwhile: Future[Any], *, show_progress: bool
) -> DeviceRunner:
    """If this fails, or `meanwhile` does, nothing stays allocated."""
    programs, memory, stages = blueprint.programs, blueprint.memory, Stages(blueprint)
    recipes = jax.tree.leaves(programs.model)
    total = (memory.weight_bytes + memory.offloaded_bytes) * len(programs.mesh.local_devices)
    arrays: list[jax.Array] = []
    try:
        with (
            reading_threads() as threads,
            progress_bar("Loading", total, show=show_progress, unit="B", unit_scale=True) as bar,
        ):
            placer, resident = Placer(contents, programs.mesh, threads, bar.update), 0
            for recipe in recipes:
                if meanwhile.done():
                    meanwhile.result()
                with stages.weights(recipe, resident):
                    arrays.append(placer.place(recipe))
                resident += 0 if recipe.on_host else recipe.device_bytes
        meanwhile.result()
        return DeviceRunner(blueprint, arrays, show_progress=show_progress)
    except BaseException as error:
        free(arrays)
        traceback.clear_frames(error.__traceback__)
        raise
