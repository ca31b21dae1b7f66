"""Connects the parts of an engine, as a chain of values."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax

from jax_engine.console import someone_is_watching
from jax_engine.device.blueprint import Blueprint, draw_up
from jax_engine.device.runner import DeviceRunner
from jax_engine.engine import Engine
from jax_engine.generating.defaults import GenerationDefaults
from jax_engine.generating.factory import GenerationFactory
from jax_engine.loaders.checkpoint import Checkpoint, DummyCheckpoint, SafetensorsCheckpoint
from jax_engine.loaders.json_files import read_json
from jax_engine.loaders.model_files import ModelFiles
from jax_engine.loaders.placement import expected_shapes, load_weights
from jax_engine.loaders.tokenizer import load_tokenizer
from jax_engine.models_flax.families import read_spec
from jax_engine.options import EngineOptions
from jax_engine.scheduling.scheduler import Scheduler
from jax_engine.text.prompts import PromptEncoder

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class Built:
    blueprint: Blueprint
    factory: GenerationFactory
    runner: DeviceRunner
    engine: Engine


def build(model: str, options: EngineOptions) -> Built:
    """Whatever is cheap to refuse comes before the weights."""
    show = someone_is_watching() if options.use_tqdm_on_load is None else options.use_tqdm_on_load
    files = ModelFiles(model, options.revision, options.hf_token, options.download_dir, show)
    config = {**files.config(), **(options.hf_overrides or {})}
    spec = read_spec(config)
    blueprint = draw_up(spec, options, jax.devices())
    limits, programs = blueprint.limits, blueprint.programs

    tokenizer = (
        None if options.skip_tokenizer_init else load_tokenizer(_tokenizer_files(files, options))
    )
    factory = GenerationFactory(
        PromptEncoder(tokenizer, spec.vocab_size, limits.max_model_len),
        _generation_defaults(files, config, tokenizer, options),
        max_logprobs=programs.functions.sampler.max_logprobs,
        seed=options.seed,
    )

    checkpoint: Checkpoint
    if options.load_format == "dummy":
        checkpoint = DummyCheckpoint(expected_shapes(programs.model))
    else:
        checkpoint = SafetensorsCheckpoint(files.weight_files())
    weights = load_weights(programs.model, checkpoint, programs.mesh, show_progress=show)
    runner = DeviceRunner(programs, weights, show_progress=show)
    scheduler = Scheduler(limits, prefix_caching=options.enable_prefix_caching)
    return Built(blueprint, factory, runner, Engine(scheduler, runner, spec.num_layers))


def _tokenizer_files(files: ModelFiles, options: EngineOptions) -> ModelFiles:
    name = options.tokenizer or files.name
    revision = options.tokenizer_revision or (files.revision if name == files.name else None)
    own = dataclasses.replace(files, name=name, revision=revision)
    return files if own == files else own


def _generation_defaults(
    files: ModelFiles,
    config: dict[str, Any],
    tokenizer: "PreTrainedTokenizerBase | None",
    options: EngineOptions,
) -> GenerationDefaults:
    path = files.folder / "generation_config.json"
    own = chosen = read_json(path) if path.exists() else {}
    if options.generation_config == "vllm":
        chosen = {}
    elif options.generation_config != "auto":
        chosen = read_json(Path(options.generation_config).expanduser() / path.name)
    # The model ends its texts with its own tokens, wherever the sampling defaults come from.
    eos_values = [config.get("eos_token_id"), own.get("eos_token_id")]
    eos_values.append(None if tokenizer is None else tokenizer.eos_token_id)
    override = options.override_generation_config or {}
    return GenerationDefaults.merge(chosen, override, eos_values, is_models_own=chosen is own)
