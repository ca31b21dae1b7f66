import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from jax_engine.config.info import ModelInfo
from jax_engine.console import notice, someone_is_watching
from jax_engine.errors import InvalidInputError, ModelError
from jax_engine.loaders.checkpoint import Checkpoint, find_contents, naming_context
from jax_engine.loaders.description import (
    DRAFTER_KEY,
    FORMAT_KEY,
    PROCESSOR_KEY,
    ModelDescription,
    overridden,
    without_parts,
)
from jax_engine.loaders.hub.json_files import read_json
from jax_engine.loaders.hub.lazy_tokenizer import LazyTokenizer
from jax_engine.loaders.hub.model_files import ADAPTER_CONFIG, TOKENIZER_FILES, ModelFiles
from jax_engine.loaders.hub.sentence_transformers import read_embedder
from jax_engine.loaders.hub.tokenizer import has_tokenizer_files
from jax_engine.loaders.joint import JointCheckpoint
from jax_engine.loaders.lora import Adapter
from jax_engine.loaders.vision import read_processor_settings
from jax_engine.models_flax.config import Config
from jax_engine.models_flax.families.poolers import EMBEDDER_KEY
from jax_engine.models_flax.registry import by_model_type
from jax_engine.options import EngineOptions
from jax_engine.requests.generation.defaults import GenerationDefaults, settings_in_config


class ModelSource:
    """A model's config, tokenizer and checkpoint, read as the options say."""

    def __init__(self, model: str, options: EngineOptions) -> None:
        self._options, asked = options, options.use_tqdm_on_load
        self.shows_progress = someone_is_watching() if asked is None else asked
        self._named = ModelFiles(
            model, options.revision, options.hf_token, options.download_dir, self.shows_progress
        )
        self.files, self._adapter = _base_and_adapter(self._named, options.lora)
        config = self.files.config()
        if FORMAT_KEY not in config:  # A converted one has hf_overrides in it, and they win.
            config = by_model_type(config)
        config = overridden(config, options.hf_overrides or {})
        self._modules_files = self._holder_of("modules.json")
        if options.runner != "generate" and (embedder := read_embedder(self._modules_files.folder)):
            config = {EMBEDDER_KEY: embedder, **config}
        if options.runner == "pooling":
            config = {EMBEDDER_KEY: {}, **config}
        self.description = ModelDescription(config, options.quantization)
        generates = self.description.spec.pooler is None
        self._drafter_files = self.files
        if options.speculative_config:
            if not generates:
                raise InvalidInputError(
                    "speculative_config is for models that generate, and this one pools"
                )
            self._add_drafter(options.speculative_config)
        self.why_no_images: str | None = "limit_mm_per_prompt allows none"
        if options.max_images:
            with self._unless_unusable():
                self._add_tower()
        if options.runner == "generate" and not generates:
            raise InvalidInputError(
                "runner='generate' needs a generative model, and this one pools"
            )
        if options.pooler_config is not None and generates:
            raise InvalidInputError("pooler_config needs a pooling model, or runner='pooling'")
        if self._adapter is not None:
            if options.load_format == "dummy":
                raise InvalidInputError("lora needs real weights, and load_format is 'dummy'")
            self._adapter.check_suits(self.description.spec)

    @functools.cached_property
    def tokenizer_files(self) -> ModelFiles:
        options = self._options
        files = self._named if has_tokenizer_files(self._named) else self.files
        name = options.tokenizer or files.name
        revision = options.tokenizer_revision or (files.revision if name == files.name else None)
        own = dataclasses.replace(files, name=name, revision=revision)
        return files if own == files else own

    @functools.cached_property
    def tokenizer(self) -> LazyTokenizer | None:
        return None if self._options.skip_tokenizer_init else LazyTokenizer(self.tokenizer_files)

    def open_checkpoint(self) -> Checkpoint:
        """Downloads the weights, if they are not here."""
        options = self._options
        location = options.pt_load_map_location
        checkpoint = self.description.open(
            self.files,
            self._modules_files,
            options.load_format,
            location,
            self.token_id,
            self._adapter,
            options.weight_mapping or (),
        )
        if self._adapter is None and (self.files.folder / ADAPTER_CONFIG).exists():
            notice(
                f"the adapter ({ADAPTER_CONFIG}) beside the weights of {self.files.name} is left "
                "out: unless it is merged into them already, give the same name as `lora`"
            )
        parts, load_format = {}, options.load_format
        if self.description.vision is not None:
            with self._unless_unusable():
                tower = self.description.open_tower(self.files, load_format, location)
                find_contents(self.description.vision.build(naming_context(tower.layout)), tower)
                parts["vision"] = tower
        if (drafter := self.description.drafter) is not None:
            if (files := self._drafter_files) is not self.files and load_format != "dummy":
                load_format = "auto"
            parts["drafter"] = drafter.open(
                files, files, load_format, location, self.token_id, None
            )
        return JointCheckpoint(checkpoint, **parts) if parts else checkpoint

    def remove_partial_files(self) -> None:
        for files in (self.files, self._drafter_files):
            if files.bucket is not None:
                files.bucket.remove_partial_files()

    def model_info(self, defaults: GenerationDefaults) -> ModelInfo:
        files = {}
        if self.tokenizer is not None:
            configs = self.files.folder, ("config.json", "generation_config.json")
            for folder, patterns in (configs, (self.tokenizer_files.folder, TOKENIZER_FILES)):
                for path in (path for each in patterns for path in sorted(folder.glob(each))):
                    if path.is_file():
                        files[path.relative_to(folder).as_posix()] = path.absolute()
        return ModelInfo(
            config=without_parts(self.description.config),
            eos_token_ids=tuple(sorted(defaults.eos_ids)),
            tokenizer_files=files,
        )

    def token_id(self, token: str) -> int:
        if self.tokenizer is None:
            raise InvalidInputError(
                "classifier_from_token needs a tokenizer: unset skip_tokenizer_init"
            )
        if token not in (vocabulary := self.tokenizer.get_vocab()):
            raise ModelError(f"{token!r} in 'classifier_from_token' is not a token of this model")
        return vocabulary[token]

    def generation_defaults(self) -> GenerationDefaults:
        options, config, tokenizer = self._options, self.description.config, self.tokenizer
        path = self.files.folder / "generation_config.json"
        own = chosen = read_json(path) if path.exists() else settings_in_config(config)
        if options.generation_config == "vllm":
            chosen = {}
        elif options.generation_config != "auto":
            chosen = read_json(Path(options.generation_config).expanduser() / path.name)
        # The model ends its texts with its own tokens, wherever the sampling defaults come from.
        text_config = Config(config).section("text_config")
        eos_values = [each.get("eos_token_id") for each in (config, text_config, own)]
        eos_values.append(None if tokenizer is None else tokenizer.eos_token_id)
        override = options.override_generation_config or {}
        return GenerationDefaults.merge(
            chosen,
            override,
            eos_values,
            is_models_own=chosen is own,
            vocab_size=self.description.spec.vocab_size,
            max_positions=self.description.spec.max_positions,
            has_tokenizer=tokenizer is not None,
        )

    @contextlib.contextmanager
    def _unless_unusable(self) -> Iterator[None]:
        """Unless images were asked for, a model whose tower cannot be used still serves text."""
        try:
            yield
        except ModelError as error:
            if self._options.asks_for_images:
                raise
            config = {k: v for k, v in self.description.config.items() if k != PROCESSOR_KEY}
            self.description = dataclasses.replace(self.description, config=config)
            self.why_no_images = str(error)

    def _add_tower(self) -> None:
        if not self.description.config.get("vision_config"):
            raise ModelError("config.json has no vision_config")
        if find_spec("PIL") is None:
            raise ModelError("Pillow is not installed, which the `images` extra adds")
        settings = read_processor_settings(self.files.folder) | (
            self._options.mm_processor_kwargs or {}
        )
        config = {**self.description.config, PROCESSOR_KEY: settings}
        self.description = dataclasses.replace(self.description, config=config)
        if self.description.vision is not None:
            self.why_no_images = None

    def _add_drafter(self, settings: dict[str, Any]) -> None:
        drafter = {"method": settings["method"], "quantization": settings.get("quantization")}
        if "model" in settings:
            where = {"name": settings["model"], "revision": settings.get("revision")}
            self._drafter_files = dataclasses.replace(self._named, **where)
            drafter["config"] = self._drafter_files.config()
        if settings["method"] != "ngram":
            config = {**self.description.config, DRAFTER_KEY: drafter}
            self.description = dataclasses.replace(self.description, config=config)

    def _holder_of(self, name: str) -> ModelFiles:
        return self._named if (self._named.folder / name).exists() else self.files


def _base_and_adapter(named: ModelFiles, lora: str | None) -> tuple[ModelFiles, Adapter | None]:
    """As in transformers, a folder with only an adapter stands for its base model with it."""
    if lora is not None:
        return named, Adapter(dataclasses.replace(named, name=lora, revision=None))
    if (named.folder / ADAPTER_CONFIG).exists() and not (named.folder / "config.json").exists():
        adapter = Adapter(named)
        if (base := adapter.base()) is not None:
            try:
                base.config()
            except ModelError as error:
                raise ModelError(
                    f"{named.name} holds only an adapter, whose base model cannot be read "
                    f"({error}): load the base model, and give this as `lora`"
                ) from error
            return base, adapter
    return named, None
