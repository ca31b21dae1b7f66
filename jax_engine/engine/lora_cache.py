"""Reads requests' adapters on their callers' threads, and keeps the latest on the host."""

import functools
import threading
import weakref
from pathlib import Path

from jax_engine.config.engine_config import EngineConfig
from jax_engine.errors import InvalidInputError, ModelError
from jax_engine.loaders.containers.arrays import open_arrays
from jax_engine.loaders.hub.model_files import ModelFiles
from jax_engine.loaders.lora import Adapter, AdapterConfig, by_own_names
from jax_engine.loaders.lora_packing import pack_adapter
from jax_engine.lora_request import LoRARequest
from jax_engine.options import EngineOptions
from jax_engine.scheduler.sequence import PackedAdapter
from jax_engine.utils import checks


class LoraCache:
    """An open request holds its own adapter, so an eviction never harms one."""

    def __init__(self, config: EngineConfig, options: EngineOptions) -> None:
        self._config, self._options = config, options
        self._read = functools.lru_cache(options.max_cpu_loras or 4 * options.max_loras)(
            self._read_files
        )
        self._from_arrays = weakref.WeakKeyDictionary[LoRARequest, PackedAdapter]()
        # Many requests for a new adapter read it once, and hold up none for another.
        self._locks = weakref.WeakValueDictionary[object, threading.Lock]()

    def get(self, request: object) -> PackedAdapter | None:
        if request is None:
            return None
        if not isinstance(request, LoRARequest):
            checks.refuse("lora_request", "a LoRARequest or None", request)
        if self._config.context.lora is None:
            raise InvalidInputError("lora_request needs an engine with enable_lora=True")
        try:
            with self._locks.setdefault(request.lora_path or request, threading.Lock()):
                return self._get(request)
        except ModelError as error:
            raise InvalidInputError(f"the adapter {request.lora_name!r}: {error}") from error

    def _get(self, request: LoRARequest) -> PackedAdapter:
        if request.lora_path is not None:
            return self._read(str(request.lora_path), _version_of(Path(request.lora_path)))
        if request not in self._from_arrays:
            config = AdapterConfig(request.peft_config or {}, "peft_config")
            tensors = by_own_names(open_arrays(request.lora_tensors or {}))
            self._from_arrays[request] = pack_adapter(
                config, tensors, self._config.model, self._config.context
            )
        return self._from_arrays[request]

    def _read_files(self, name: str, _version: object) -> PackedAdapter:
        options = self._options
        adapter = Adapter(ModelFiles(name, None, options.hf_token, options.download_dir))
        tensors = adapter.open(options.pt_load_map_location)
        return pack_adapter(adapter.config, tensors, self._config.model, self._config.context)


def _version_of(folder: Path) -> object:
    """Changes when a file does. A hub name has none."""
    files = (path.stat() for path in sorted(folder.expanduser().glob("adapter_*")) if path.exists())
    return tuple((each.st_ino, each.st_size, each.st_mtime_ns) for each in files)
