"""PyTorch pickles, through `torch.load` with `weights_only=True`."""

import functools
import pickle
import re
import threading
import warnings
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  Teaches NumPy the names of the narrow floats.
import numpy as np

from jax_engine.errors import InvalidInputError, ModelError
from jax_engine.loaders.containers import torchao_pickles
from jax_engine.loaders.containers.tensors import Tensor, reading

MapLocation = str | Mapping[str, str]

# Where training scripts keep the weights, beside the optimizer's state.
_NESTS = ("state_dict", "model_state_dict", "model", "module")
# The pages of a mapped file count as the process's memory, so files are mapped again this often.
_MAPPED_BYTES = 256 * 2**20


def open_pytorch(paths: Sequence[Path], location: MapLocation) -> Iterator[tuple[str, Tensor]]:
    if find_spec("torch") is None:
        raise ModelError(
            f"{paths[0]} is a PyTorch file, which needs torch: install jax-engine's [torch] extra"
        )
    files = _PickleFiles(location)
    for path in paths:
        for name, array in files.arrays(path).items():
            read = functools.partial(files.read, path, name)
            yield name, Tensor(array.shape, array.dtype.name, path, read)


class _PickleFiles:
    """Loads files on demand, and bounds how much of them stays mapped."""

    def __init__(self, location: MapLocation) -> None:
        self._devices = _DeviceMap({"": location} if isinstance(location, str) else location)
        self._loaded: dict[Path, dict[str, np.ndarray]] = {}
        self._mapped: set[Path] = set()
        self._touched = 0
        self._lock = threading.Lock()

    def arrays(self, path: Path) -> dict[str, np.ndarray]:
        if path not in self._loaded:
            is_zip = zipfile.is_zipfile(path)  # Files from before PyTorch 1.6 cannot be mapped.
            self._loaded[path] = _load(path, self._devices, is_zip=is_zip)
            if is_zip and self._devices.stayed_on_cpu:
                self._mapped.add(path)
        return self._loaded[path]

    def read(self, path: Path, name: str, index: tuple[slice, ...]) -> np.ndarray:
        with self._lock:
            if self._touched > _MAPPED_BYTES:
                self._loaded = {k: v for k, v in self._loaded.items() if k not in self._mapped}
                self._touched = 0
            array = self.arrays(path)[name]
            self._touched += array[index[:1]].nbytes
        return np.asarray(array[index])


class _DeviceMap(dict[str, str]):
    """A `map_location` for torch.load, with "" and device types such as "cuda" as keys too."""

    def __init__(self, targets: Mapping[str, str]) -> None:
        super().__init__(targets)
        self.stayed_on_cpu = True
        for target in self.values():
            _require_device(target, f"pt_load_map_location names {target!r}")

    def get(self, saved: Any, _default: Any = None, /) -> Any:
        keys = (str(saved), str(saved).partition(":")[0], "")
        target = next((self[key] for key in keys if key in self), str(saved))
        _require_device(target, f"pt_load_map_location leaves tensors on {target!r}")
        if target.startswith("xla") and not keys[0].startswith("xla"):
            return "cpu"  # torch-xla has no storages. It rebuilds its tensors from the CPU's.
        self.stayed_on_cpu &= target.startswith("cpu")
        return target


def _require_device(name: str, claim: str) -> None:
    import torch

    kind, _, index = name.partition(":")
    if kind == "cpu":
        return
    if kind == "xla" and find_spec("torch_xla"):
        import torch_xla

        count = torch_xla.device_count()
    else:
        backend: Any = getattr(torch, kind, None)
        is_there = hasattr(backend, "device_count") and backend.is_available()
        count = backend.device_count() if is_there else 0
    if int(index or 0) >= count:
        raise InvalidInputError(
            f"{claim}, but torch sees {count} {kind} device(s) here: use 'cpu', the default"
        )


def _load(path: Path, devices: _DeviceMap, *, is_zip: bool) -> dict[str, np.ndarray]:
    import torch

    with reading(path), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected pickle protocol")
        named = torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_zip else []
        try:
            with torch.serialization.safe_globals(torchao_pickles.stand_ins(named)):
                content = torch.load(path, devices, weights_only=True, mmap=is_zip)
        except pickle.UnpicklingError as error:
            if culprit := re.search(r"GLOBAL ([\w.]+)", str(error)):
                raise ModelError(
                    f"{path} would run code to load ({culprit[1]}), which jax-engine never does: "
                    "save the model's state_dict() alone, or use safetensors"
                ) from error
            raise
    while isinstance(content, Mapping) and (
        nests := [key for key in _NESTS if isinstance(content.get(key), Mapping)]
    ):
        content = content[nests[0]]
    items = content.items() if isinstance(content, Mapping) else ()
    tensors = {str(name): value for name, value in items if isinstance(value, torch.Tensor)}
    if not tensors:
        raise ModelError(f"{path} holds no named tensors: save the model's state_dict()")
    with reading(path):
        return {name: as_array(each) for name, each in torchao_pickles.flatten(tensors, path)}


def as_array(tensor: Any) -> np.ndarray:
    import torch

    # torch gives NumPy no narrow floats, so every type crosses as integers of its size.
    integers = tensor.detach().cpu().view(getattr(torch, f"int{8 * tensor.element_size()}"))
    return integers.numpy().view(str(tensor.dtype).removeprefix("torch."))
