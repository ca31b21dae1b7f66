"""A model's files, as the options say to read them."""

import dataclasses
import functools
from pathlib import Path
from typing import TYPE_CHECKING

from jax_engine.console import someone_is_watching
from jax_engine.errors import InvalidInputError, ModelError
from jax_engine.generating.defaults import GenerationDefaults
from jax_engine.info import ModelInfo
from jax_engine.loaders.checkpoint import Checkpoint
from jax_engine.loaders.json_files import read_json
from jax_engine.loaders.lora import Adapter
from jax_engine.loaders.model import Description, overridden
from jax_engine.loaders.model_files import TOKENIZER_FILES, ModelFiles
from jax_engine.loaders.sentence_transformers import read_embedder
from jax_engine.loaders.tokenizer import load_tokenizer
from jax_engine.models_flax.config import Config
from jax_engine.models_flax.families.poolers import EMBEDDER_KEY
from jax_engine.options import EngineOptions

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class ModelSource:
    def __init__(self, model: str, options: EngineOptions) -> None:
        self._options, asked = options, options.use_tqdm_on_load
        self.shows_progress = someone_is_watching() if asked is None else asked
        self.files = ModelFiles(
            model, options.revision, options.hf_token, options.download_dir, self.shows_progress
        )
        config = overridden(self.files.config(), options.hf_overrides or {})
        if options.runner != "generate" and (embedder := read_embedder(self.files.folder)):
            config = {EMBEDDER_KEY: embedder, **config}
        if options.runner == "pooling":
            config = {EMBEDDER_KEY: {}, **config}
        self.description = Description(config, options.quantization)
        generates = self.description.spec.pooler is None
        if options.runner == "generate" and not generates:
            raise InvalidInputError(
                "runner='generate' needs a generative model, and this one pools"
            )
        if options.pooler_config is not None and generates:
            raise InvalidInputError("pooler_config needs a pooling model, or runner='pooling'")
        self._adapter = None
        if options.lora is not None:
            if options.load_format == "dummy":
                raise InvalidInputError("lora needs real weights, and load_format is 'dummy'")
            self._adapter = Adapter(
                dataclasses.replace(self.files, name=options.lora, revision=None)
            )

    @functools.cached_property
    def tokenizer_files(self) -> ModelFiles:
        files, options = self.files, self._options
        name = options.tokenizer or files.name
        revision = options.tokenizer_revision or (files.revision if name == files.name else None)
        own = dataclasses.replace(files, name=name, revision=revision)
        return files if own == files else own

    @functools.cached_property
    def tokenizer(self) -> "PreTrainedTokenizerBase | None":
        return None if self._options.skip_tokenizer_init else load_tokenizer(self.tokenizer_files)

    def open_checkpoint(self) -> Checkpoint:
        """Downloads the weights, if they are not here."""
        options = self._options
        location = options.pt_load_map_location
        return self.description.open(
            self.files, options.load_format, location, self.token_id, self._adapter
        )

    def model_info(self, defaults: GenerationDefaults) -> ModelInfo:
        files = {}
        if self.tokenizer is not None:
            configs = self.files.folder, ("config.json", "generation_config.json")
            for folder, patterns in (configs, (self.tokenizer_files.folder, TOKENIZER_FILES)):
                for path in (path for each in patterns for path in sorted(folder.glob(each))):
                    if path.is_file():
                        files[path.relative_to(folder).as_posix()] = path.absolute()
        return ModelInfo(
            config=self.description.config,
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
        own = chosen = read_json(path) if path.exists() else {}
        if options.generation_config == "vllm":
            chosen = {}
        elif options.generation_config != "auto":
            chosen = read_json(Path(options.generation_config).expanduser() / path.name)
        # The model ends its texts with its own tokens, wherever the sampling defaults come from.
        text_config = Config(config).section("text_config")
        eos_values = [each.get("eos_token_id") for each in (config, text_config, own)]
        eos_values.append(None if tokenizer is None else tokenizer.eos_token_id)
        override = options.override_generation_config or {}
        return GenerationDefaults.merge(chosen, override, eos_values, is_models_own=chosen is own)
