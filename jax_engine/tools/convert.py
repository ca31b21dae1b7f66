"""Converts a model to an Orbax checkpoint."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import jax.numpy as jnp

from jax_engine.config.source import ModelSource
from jax_engine.console import progress_bar
from jax_engine.errors import InvalidInputError
from jax_engine.loaders import conversion
from jax_engine.loaders.checkpoint import find_contents, naming_context
from jax_engine.loaders.description import FORMAT_KEY
from jax_engine.loaders.hub.model_files import TOKENIZER_FILES
from jax_engine.loaders.hub.tokenizer import require_tokenizer_files
from jax_engine.loaders.placement.placer import reading_threads
from jax_engine.loaders.quantization import converted
from jax_engine.models_flax.decoder import Decoder
from jax_engine.options import LOADING_OPTIONS, EngineOptions
from jax_engine.utils import checks


def convert(model: str | os.PathLike[str], output: str | os.PathLike[str], **options: Any) -> Path:
    """Writes `model` to the new folder `output`, which `LLM` then loads like any other.

    The options are those of `LLM` that say what to load, such as `quantization` and `dtype`.
    """
    chosen = EngineOptions.from_keywords(**options)
    for name in (field.name for field in dataclasses.fields(chosen)):
        if name in options and name not in LOADING_OPTIONS:
            raise InvalidInputError(
                f"{name} is not stored in a checkpoint: give it when you load one"
            )
    target = Path(checks.path("output", output)).expanduser().resolve()
    conversion.check_is_free(target)
    text_only = dataclasses.replace(chosen, limit_mm_per_prompt={"image": 0})
    source = ModelSource(checks.path("model", model), text_only)
    scheme = source.description.scheme
    if not chosen.skip_tokenizer_init:
        require_tokenizer_files(source.tokenizer_files)

    checkpoint = source.open_checkpoint()
    decoder = Decoder(checkpoint.spec, naming_context(checkpoint.layout))
    contents, modules = find_contents(decoder, checkpoint), conversion.modules_of(decoder)
    config = _without_quantization(source.description.config)
    config.pop("transformers_weights", None)  # It names the source's file.
    layouts = {name: layout for name, (_, layout) in modules.items() if layout}
    config[FORMAT_KEY] = converted.format_version(layouts.values())
    if scheme is not None and layouts:
        config["quantization_config"] = converted.describe(scheme.method, layouts)
    dtypes = {}
    if chosen.dtype != "auto":
        config["dtype"] = config["torch_dtype"] = chosen.dtype
        pooler = checkpoint.spec.pooler
        in_float32 = {projection.name for projection in pooler.projections} if pooler else set()
        dtypes = dict.fromkeys(modules.keys() - in_float32, jnp.dtype(chosen.dtype))

    with (
        conversion.new_folder(target) as folder,
        reading_threads() as threads,
        progress_bar("Converting", len(modules), show=source.shows_progress, unit="matrix") as bar,
    ):
        conversion.write_config(folder, config)
        conversion.copy_files(source.files.folder, ["generation_config.json"], folder)
        if not chosen.skip_tokenizer_init:
            conversion.copy_files(source.tokenizer_files.folder, TOKENIZER_FILES, folder)
        conversion.write_weights(folder, modules, contents, dtypes, threads, bar.update)
    return target


def _without_quantization(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_quantization(value) if key == "text_config" and value else value
        for key, value in config.items()
        if key not in ("quantization_config", "compression_config", "quantization")
    }
