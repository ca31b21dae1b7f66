"""Finds a model's files, in a folder or on the Hugging Face hub."""

import functools
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import errors as hub_errors
from huggingface_hub import snapshot_download
from tqdm.auto import tqdm

from jax_engine.errors import ModelError, first_line
from jax_engine.loaders.json_files import read_json

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_QUIET_SECONDS = 0.5
_SMALL_FILES = [
    _INDEX,
    "config.json",
    "generation_config.json",
    "added_tokens.json",
    "additional_chat_templates/*",
    "chat_template.*",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer*",
    "vocab.*",
]


@dataclass
class ModelFiles:
    """From the hub, the small files come first, so that an unusable model costs no big download."""

    name: str
    revision: str | None = None
    token: str | bool | None = field(default=None, repr=False)
    cache_dir: str | None = None
    show_progress: bool = False

    @functools.cached_property
    def folder(self) -> Path:
        path = Path(self.name).expanduser()
        if self._is_local:
            return path
        if path.exists():
            raise ModelError(f"{self.name} is a file; give the folder that holds config.json")
        if path.is_absolute() or self.name.startswith("."):
            raise ModelError(f"there is no folder {self.name}")
        return self._download(_SMALL_FILES, self.revision)

    def config(self) -> dict[str, Any]:
        return read_json(self.folder / "config.json")

    def weight_files(self) -> list[Path]:
        names = self._weight_names()
        if not self._is_local and not all((self.folder / name).exists() for name in names):
            # A snapshot's folder is named for its commit, which keeps weights and config together.
            self._download(names, self.folder.name)
        if names == [_WEIGHTS] and not (self.folder / _WEIGHTS).exists():
            others = sorted(self.folder.glob("*.safetensors"))
            if not others:
                raise ModelError(f"{self.name} has no weights in safetensors format")
            return others
        return [self.folder / name for name in names]

    @property
    def _is_local(self) -> bool:
        return bool(self.name) and Path(self.name).expanduser().is_dir()

    def _weight_names(self) -> list[str]:
        index = self.folder / _INDEX
        # Saving one file over a sharded checkpoint leaves the old index behind.
        if (self.folder / _WEIGHTS).exists() or not index.exists():
            return [_WEIGHTS]
        weight_map = read_json(index).get("weight_map")
        if not isinstance(weight_map, dict):
            raise ModelError(f"{index} has no 'weight_map'")
        return sorted(set(map(str, weight_map.values())))

    def _download(self, patterns: list[str], revision: str | None) -> Path:
        try:
            folder = snapshot_download(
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
            raise ModelError(
                f"{self.name!r} is not a folder, and could not be fetched from the Hugging Face "
                f"hub: {first_line(error.__cause__ or error)}"
            ) from error
        return Path(folder)


def _download_bar(show: bool) -> Any:
    class Bar(tqdm):  # type: ignore[type-arg]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            kwargs.pop("name", None)
            super().__init__(*args, **{**kwargs, "disable": not show, "delay": _QUIET_SECONDS})

        def refresh(self, *args: Any, **kwargs: Any) -> None:
            # The hub's client redraws by itself, which would show empty bars for cached files.
            if self.format_dict.get("elapsed", 0) >= _QUIET_SECONDS:
                super().refresh(*args, **kwargs)

    return Bar
