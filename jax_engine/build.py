"""Connects the parts of an engine, as a chain of values."""

from dataclasses import dataclass

import jax

from jax_engine.console import notice, progress_bar
from jax_engine.device.blueprint import Blueprint, draw_up
from jax_engine.device.runner import DeviceRunner
from jax_engine.engine import Engine
from jax_engine.generating.factory import GenerationFactory
from jax_engine.loaders.checkpoint import find_contents
from jax_engine.loaders.placement import Placer, reading_threads
from jax_engine.loaders.tokenizer import load_tokenizer
from jax_engine.options import EngineOptions
from jax_engine.scheduling.scheduler import Scheduler
from jax_engine.source import ModelSource
from jax_engine.text.prompts import PromptEncoder


@dataclass(frozen=True)
class Built:
    blueprint: Blueprint
    factory: GenerationFactory
    runner: DeviceRunner
    engine: Engine


def build(model: str, options: EngineOptions) -> Built:
    """Whatever is cheap to refuse comes before the weights are downloaded."""
    source = ModelSource(model, options)
    draw_up(source.description.spec, source.description.layout, options, jax.devices())
    tokenizer = None if options.skip_tokenizer_init else load_tokenizer(source.tokenizer_files)
    defaults = source.generation_defaults(tokenizer)

    # The tensors have the last word on names, and on which modules are quantized.
    checkpoint = source.open_checkpoint()
    spec = checkpoint.spec
    blueprint = draw_up(spec, checkpoint.layout, options, jax.devices())
    limits, programs = blueprint.limits, blueprint.programs
    contents = find_contents(programs.model, checkpoint)
    if options.max_model_len is None and limits.max_model_len < spec.max_positions:
        notice(
            f"max_model_len is lowered from {spec.max_positions} to {limits.max_model_len}, which "
            "is what the KV pool holds; kv_cache_memory_bytes sets its size"
        )
    factory = GenerationFactory(
        PromptEncoder(tokenizer, spec.vocab_size, limits.max_model_len),
        defaults,
        max_logprobs=programs.functions.sampler.max_logprobs,
        seed=options.seed,
    )

    total = blueprint.memory.weight_bytes * len(programs.mesh.local_devices)
    with (
        reading_threads() as threads,
        progress_bar(
            "Loading", total, show=source.shows_progress, unit="B", unit_scale=True
        ) as bar,
    ):
        placer = Placer(contents, programs.mesh, threads, bar.update)
        weights = jax.tree.map(placer.place, programs.model)
    runner = DeviceRunner(programs, weights, show_progress=source.shows_progress)
    scheduler = Scheduler(limits, prefix_caching=options.enable_prefix_caching)
    return Built(blueprint, factory, runner, Engine(scheduler, runner, spec.num_layers))
