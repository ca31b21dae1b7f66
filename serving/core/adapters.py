"""The adapters that the server lists as models."""

import itertools
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING

from jax_engine import InvalidInputError, LoRARequest
from jax_engine.serving.core.failures import RequestError, invalid
from jax_engine.serving.core.folders import folder_within
from jax_engine.serving.core.options import ServerOptions

if TYPE_CHECKING:
    from jax_engine import AsyncLLM

_MOST_ADAPTERS, _LONGEST_NAME = 4096, 256


class Adapters:
    """Names for adapters. A request that has started keeps its adapter, whatever changes here."""

    def __init__(self, options: ServerOptions, model_names: list[str]) -> None:
        self.by_name: dict[str, LoRARequest] = {}
        self._options, self._model_names, self._ids = options, model_names, itertools.count(1)

    async def load_given(self, llm: "AsyncLLM") -> None:
        if (self._options.lora_modules or self._options.lora_dir) and not llm.info.max_loras:
            raise InvalidInputError("--lora-modules and --lora-dir need --enable-lora")
        for name, path in self._options.adapters:
            await self._add(llm, name, path, replace=False)

    async def load(self, llm: "AsyncLLM", name: str, path: str, *, replace: bool) -> None:
        await self._add(llm, name, folder_within(self._folder, path, "--lora-dir"), replace=replace)

    def unload(self, name: str) -> None:
        if self._folder and self.by_name.pop(name, None) is None:
            message = f"there is no adapter {name[:_LONGEST_NAME]!r}"
            raise RequestError(HTTPStatus.NOT_FOUND, "model_not_found", message, "lora_name")

    @property
    def _folder(self) -> str:
        if not self._options.lora_dir:
            message = "loading and unloading adapters needs --lora-dir"
            raise RequestError(HTTPStatus.NOT_FOUND, None, message)
        return self._options.lora_dir

    async def _add(self, llm: "AsyncLLM", name: str, path: str | Path, *, replace: bool) -> None:
        if not (0 < len(name) <= _LONGEST_NAME and name.isprintable()) or "," in name:
            raise InvalidInputError(
                f"lora_name must be 1 to {_LONGEST_NAME} printable characters, and no comma"
            )
        await llm.add_lora(request := LoRARequest(name, next(self._ids), path))
        if name in self._model_names or (name in self.by_name and not replace):
            raise InvalidInputError(f"a model named {name!r} is served already")
        if name not in self.by_name and len(self.by_name) >= _MOST_ADAPTERS:
            raise invalid(f"{_MOST_ADAPTERS} adapters are loaded: unload one first")
        self.by_name[name] = request
