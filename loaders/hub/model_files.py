"""Finds a model's files, in a folder, in a bucket or on the Hugging Face hub."""

import fnmatch
import functools
import glob
import os
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jax_engine.errors import ModelError
from jax_engine.loaders.hub import sentence_transformers
from jax_engine.loaders.hub.bucket import SCHEME, Bucket
from jax_engine.loaders.hub.json_files import read_json
from jax_engine.models_flax.config import Config

if TYPE_CHECKING:
    from jax_engine.loaders.hub.repository import Repository

_DEEPEST_FOLDER = 5  # Orbax keeps its data this far down.
# Older quantizers keep their settings beside config.json.
QUANTIZER_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
_MODELOPT_FILE = "hf_quant_config.json"
TOKENIZER_FILES = [
    "added_tokens.json",
    "additional_chat_templates/*",
    "chat_template.*",
    "merges.txt",
    "sentencepiece.bpe.model",
    "special_tokens_map.json",
    "tokenizer*",
    "vocab.*",
]
ADAPTER_CONFIG = "adapter_config.json"
_TRAINERS_SHARDS = {
    ".distcp": "join them with `accelerate merge-weights`",
    "_optim_states.pt": "join them with DeepSpeed's zero_to_fp32.py",
}
_SMALL_FILES = [
    ADAPTER_CONFIG,
    "config.json",
    "generation_config.json",
    "model.safetensors.index.json",
    "preprocessor_config.json",
    "processor_config.json",
    "pytorch_model.bin.index.json",
    _MODELOPT_FILE,
    *QUANTIZER_FILES,
    *sentence_transformers.FILES,
    *TOKENIZER_FILES,
]


@dataclass
class ModelFiles:
    """A model's folder, bucket or repository. Small files come first, so a bad one fails early."""

    name: str
    revision: str | None = None
    token: str | bool | None = field(default=None, repr=False)
    cache_dir: str | None = None
    show_progress: bool = False

    @functools.cached_property
    def bucket(self) -> Bucket | None:
        return Bucket(self.name, self.cache_dir) if self.name.startswith(SCHEME) else None

    @functools.cached_property
    def folder(self) -> Path:
        if (bucket := self.bucket) is not None:
            if self.revision is not None:
                raise ModelError(f"revision is for the Hugging Face hub, and not for {self.name}")
            for name in {x for each in _SMALL_FILES for x in fnmatch.filter(bucket.objects, each)}:
                bucket.download(name)
            return bucket.folder
        path = Path(self.name).expanduser()
        if self._is_local:
            return path
        if path.exists():
            self.refuse_other_kinds([path.name])
            raise ModelError(f"{self.name} is a file; give the folder that holds config.json")
        if path.is_absolute() or self.name.startswith("."):
            raise ModelError(f"there is no folder {self.name}")
        return self._repository.download(_SMALL_FILES, self.revision)

    def config(self) -> dict[str, Any]:
        if not (self.folder / "config.json").exists():
            self.refuse_other_kinds(self.names())
        config = read_json(self.folder / "config.json")
        if not config.get("quantization_config") and (found := self._other_quantization(config)):
            config["quantization_config"] = found
        return config

    def names_here(self) -> list[str]:
        """The files that are on this machine, as paths within the folder."""
        names = []
        for parent, folders, files in os.walk(self.folder, followlinks=True):
            inside = Path(parent).relative_to(self.folder)
            is_deepest = len(inside.parts) >= _DEEPEST_FOLDER
            folders[:] = [] if is_deepest else [n for n in folders if not n.startswith(".")]
            names += [(inside / name).as_posix() for name in files]
        return names

    def has_weights_here(self) -> bool:
        return self._is_local or any(self.folder.glob("*.safetensors"))

    def names(self) -> list[str]:
        """All the model's files; or, if the hub cannot be reached, those that are cached."""
        if self._is_local:
            return self.names_here()
        if self.bucket is not None:
            return list(self.bucket.objects)
        # A snapshot's folder is named for its commit, which keeps weights and config together.
        return self._repository.names(self.folder.name) or self.names_here()

    def fetch(self, names: list[str]) -> list[Path]:
        paths = [self.folder / name for name in names]
        if self.bucket is not None:
            for name in (name for name in names if not (self.folder / name).exists()):
                self.bucket.download(name)
        elif not self._is_local and not all(path.exists() for path in paths):
            self._repository.download([*map(glob.escape, names)], self.folder.name)
        return paths

    def refuse_other_kinds(self, names: Collection[str]) -> None:
        """Explains a model without a config or weights, if its `names` show why."""
        if ADAPTER_CONFIG in names:
            raise ModelError(
                f"{self.name} holds only an adapter ({ADAPTER_CONFIG}): load its base model, and "
                "give this as `lora`"
            )
        if others := sorted(name for name in names if name.lower().endswith(".gguf")):
            raise ModelError(
                f"{self.name} is in GGUF format ({others[0]}), which is not supported: use the "
                "model that it was made from, with quantization='int8' or 'int4' if it is large"
            )
        for ending, cure in _TRAINERS_SHARDS.items():
            if shard := next((name for name in sorted(names) if name.endswith(ending)), None):
                raise ModelError(f"{self.name} holds only a trainer's shards ({shard}): {cure}")

    def _other_quantization(self, config: dict[str, Any]) -> dict[str, Any] | None:
        """From the quantizers that write no quantization_config."""
        for name, method in QUANTIZER_FILES.items():
            if (self.folder / name).exists():
                return {"quant_method": method, **read_json(self.folder / name)}
        if (path := self.folder / _MODELOPT_FILE).exists():
            settings = Config(read_json(path), path.name).section("quantization")
            if settings.get("quant_algo"):  # Without one, only the KV cache is quantized.
                return {**settings, "quant_method": "modelopt", "file": path.name}
        if isinstance(mlx := config.get("quantization"), dict) and "bits" in mlx:
            return {**mlx, "quant_method": "mlx"}
        return None

    @property
    def _is_local(self) -> bool:
        return bool(self.name) and Path(self.name).expanduser().is_dir()

    @property
    def _repository(self) -> "Repository":
        # The hub's client is slow to import, and a folder or a bucket does not need it.
        from jax_engine.loaders.hub.repository import Repository

        return Repository(self.name, self.token, self.cache_dir, self.show_progress)
