"""Finds a model's files, in a folder, in a bucket or on the Hugging Face hub."""

import errno
import fnmatch
import functools
import glob
import os
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from huggingface_hub import constants as hub_constants
from huggingface_hub import errors as hub_errors
from huggingface_hub import model_info, snapshot_download
from tqdm.auto import tqdm

from jax_engine.console import logger
from jax_engine.errors import ModelError, first_line
from jax_engine.loaders.hub import sentence_transformers
from jax_engine.loaders.hub.bucket import SCHEME, Bucket
from jax_engine.loaders.hub.json_files import read_json
from jax_engine.models_flax.config import Config

P = ParamSpec("P")
T = TypeVar("T")

_PAUSES = (1, 2, 4, 8, 16)  # Seconds between retries.
_LONGEST_PAUSE = 60
_QUIET_SECONDS = 0.5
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
        return self._download(_SMALL_FILES, self.revision)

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
        try:
            # A snapshot's folder is named for its commit, which keeps weights and config together.
            # Offline, list_repo_files would retry for over 20 seconds.
            info = _retrying(model_info, self.name, revision=self.folder.name, token=self.token)
            return [each.rfilename for each in info.siblings or ()]
        except Exception:  # The hub's client lets its HTTP library's errors through.
            return self.names_here()

    def fetch(self, names: list[str]) -> list[Path]:
        paths = [self.folder / name for name in names]
        if self.bucket is not None:
            for name in (name for name in names if not (self.folder / name).exists()):
                self.bucket.download(name)
        elif not self._is_local and not all(path.exists() for path in paths):
            self._download([*map(glob.escape, names)], self.folder.name)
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

    def _download(self, patterns: list[str], revision: str | None) -> Path:
        try:
            folder = _retrying(
                snapshot_download,
                self.name,
                revision=revision,
                allow_patterns=patterns,
                token=self.token,
                cache_dir=self.cache_dir,
                tqdm_class=_download_bar(self.show_progress),
            )
        except hub_errors.GatedRepoError as error:
            raise ModelError(
                f"{self.name} is gated: accept its terms on the hub, and pass hf_token"
            ) from error
        except hub_errors.RevisionNotFoundError as error:
            raise ModelError(f"{self.name} has no revision {revision!r}") from error
        except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError) as error:
            raise ModelError(
                f"{self.name!r} is neither a folder nor a model on the Hugging Face hub "
                "(a private one needs hf_token)"
            ) from error
        except Exception as error:  # The hub's client lets its HTTP library's errors through.
            if is_disk_full(error):
                raise ModelError(
                    f"the disk is full at {self.cache_dir or hub_constants.HF_HUB_CACHE}, where "
                    f"{self.name} is downloaded: free some space, or set download_dir"
                ) from error
            raise ModelError(
                f"{self.name!r} is not a folder, and could not be fetched from the Hugging Face "
                f"hub: {first_line(error.__cause__ or error)}"
            ) from error
        return Path(folder)


def is_disk_full(error: BaseException) -> bool:
    """Libraries in Rust and C++ pass on only the system's message."""
    texts = [os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT)]
    cause = error.__cause__ or error.__context__
    return any(text in str(error) for text in texts) or (cause is not None and is_disk_full(cause))


def _retrying(call: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Waits out a busy hub. Its client retries a download, but not the requests before it."""
    for pause in _PAUSES:
        try:
            return call(*args, **kwargs)
        except Exception as error:
            if (reply := _transient_reply(error)) is None:
                raise
            asked = reply.headers.get("Retry-After", "")
            seconds = min(int(asked), _LONGEST_PAUSE) if asked.isdecimal() else pause
            logger.warning(
                "jax-engine: the hub answered %d; trying again in %d s", reply.status_code, seconds
            )
        time.sleep(seconds)
    return call(*args, **kwargs)


def _transient_reply(error: BaseException | None) -> Any:
    """The hub's reply, if it is one that may change. A lost connection means being offline."""
    while error is not None and not isinstance(error, hub_errors.HfHubHTTPError):
        error = error.__cause__
    if error is None:
        return None
    status = error.response.status_code
    return error.response if status in (408, 429) or status >= 500 else None


def _download_bar(show: bool) -> Any:
    class Bar(tqdm):  # type: ignore[type-arg]
        """A progress bar that shows only once a download takes a while."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            kwargs.pop("name", None)
            super().__init__(*args, **{**kwargs, "disable": not show, "delay": _QUIET_SECONDS})

        def refresh(self, *args: Any, **kwargs: Any) -> None:
            # The hub's client redraws by itself, which would show empty bars for cached files.
            if self.format_dict.get("elapsed", 0) >= _QUIET_SECONDS:
                super().refresh(*args, **kwargs)

    return Bar
