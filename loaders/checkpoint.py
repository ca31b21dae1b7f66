"""Checkpoints, as named tensors that are read a piece at a time."""

import contextlib
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import ml_dtypes  # noqa: F401  Teaches NumPy the name "bfloat16", which safetensors asks for.
import numpy as np
from safetensors import SafetensorError, safe_open

from jax_engine.errors import ModelError, first_line

_FLOAT_TYPES = ("BF16", "F16", "F32", "F64")


class Checkpoint(Protocol):
    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]: ...

    def read(self, name: str, index: tuple[slice, ...]) -> np.ndarray: ...


class SafetensorsCheckpoint:
    def __init__(self, paths: Sequence[Path]) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._paths: dict[str, Path] = {}
        for path in paths:
            with _open(path) as file:
                for name in file.keys():  # noqa: SIM118  It is no dictionary.
                    if name in self._paths:
                        raise ModelError(f"tensor {name} is in both {self._paths[name]} and {path}")
                    self.shapes[name] = tuple(file.get_slice(name).get_shape())
                    self._paths[name] = path

    def read(self, name: str, index: tuple[slice, ...]) -> np.ndarray:
        # Opened for each read: a file that stays mapped counts as the process's memory.
        with _open(self._paths[name]) as file:
            tensor = file.get_slice(name)
            if tensor.get_dtype() not in _FLOAT_TYPES:
                raise ModelError(f"tensor {name} has the unsupported type {tensor.get_dtype()}")
            return tensor[index]


class DummyCheckpoint:
    """Random weights, the same for every mesh, for measuring speed without the real ones."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self.shapes = shapes

    def read(self, name: str, index: tuple[slice, ...]) -> np.ndarray:
        shape = self.shapes[name]
        noise = np.random.default_rng(zlib.crc32(name.encode())).random(shape, np.float32)[index]
        return (noise - 0.5) * shape[-1] ** -0.5 + name.endswith("norm.weight")


@contextlib.contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="numpy") as file:
            yield file
    except FileNotFoundError as error:
        raise ModelError(f"the weight file {path} is missing") from error
    except OSError as error:
        raise ModelError(f"cannot read {path}: {first_line(error)}") from error
    except SafetensorError as error:
        with path.open("rb") as raw:
            if raw.read(64).startswith(b"version https://git-lfs"):
                raise ModelError(f"{path} is a Git LFS pointer: run `git lfs pull`") from error
        raise ModelError(
            f"{path} is truncated or damaged ({first_line(error)}): fetch it again"
        ) from error
