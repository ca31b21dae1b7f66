"""A checkpoint's tensors, whatever files they are in. Each is read a piece at a time."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from jax_engine.errors import JaxEngineError, ModelError, first_line, is_out_of_memory

FLOATS = ("bfloat16", "float16", "float32", "float64")
SAME_REVISION = "check that config.json and the weights come from the same model"


@dataclass(frozen=True)
class Tensor:
    """A lazy tensor, which reads only the slices that are asked for."""

    shape: tuple[int, ...]
    dtype: str  # NumPy's name for it.
    file: Path
    read: Callable[[tuple[slice, ...]], Any]  # Takes a slice for each axis.
    is_on_device: bool = False  # Then `read` gives JAX arrays.

    def __getitem__(self, index: slice | tuple[slice, ...]) -> np.ndarray:
        """`tensor[()]` is all of it."""
        return np.asarray(self.part(*index if isinstance(index, tuple) else (index,)))

    def part(self, *index: slice) -> Any:
        """The same, left where the tensor is."""
        slices = (*index, *[slice(None)] * (len(self.shape) - len(index)))
        pairs = zip(slices, self.shape, strict=True)
        return self.read(tuple(slice(*part.indices(size)[:2]) for part, size in pairs))


@dataclass
class Tensors:
    """A checkpoint's tensors by name. It tracks which are used, so that none is ignored."""

    by_name: dict[str, Tensor] = field(default_factory=dict)
    used: set[str] = field(default_factory=set)

    def __contains__(self, name: str) -> bool:
        return name in self.by_name

    def add(self, name: str, tensor: Tensor) -> None:
        if name in self:
            raise ModelError(
                f"tensor {name} is in both {self.by_name[name].file} and {tensor.file}: "
                "remove the file that does not belong"
            )
        self.by_name[name] = tensor

    def find(self, name: str) -> Tensor:
        if name not in self:
            raise ModelError(
                f"the checkpoint lacks tensor {name}, which config.json calls for: {SAME_REVISION}"
            )
        return self.by_name[name]

    def take(self, name: str, *shapes: tuple[int, ...], dtypes: Collection[str] = FLOATS) -> Tensor:
        """Marks a tensor as used. It must have one of `shapes`, if any are given."""
        tensor = self.find(name)
        if tensor.dtype not in dtypes:
            raise ModelError(
                f"tensor {name} has the unsupported type {tensor.dtype}, where config.json calls "
                f"for {' or '.join(dtypes)}: check its quantization_config"
            )
        if shapes and tensor.shape not in shapes:
            raise ModelError(
                f"tensor {name} has shape {list(tensor.shape)}, "
                f"but config.json calls for {list(shapes[0])}: {SAME_REVISION}"
            )
        self.used.add(name)
        return tensor


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Explains a damaged file. The libraries raise many types for one, even plain `Exception`."""
    try:
        yield
    except Exception as error:
        if isinstance(error, JaxEngineError) or is_out_of_memory(error):
            raise
        raise ModelError(_diagnose(path, error)) from error


def _diagnose(path: Path, error: Exception) -> str:
    try:
        with (path / "manifest.ocdbt" if path.is_dir() else path).open("rb") as file:
            start = file.read(64)
    except FileNotFoundError as missing:
        return f"the weight file {missing.filename} is missing: fetch it again"
    except OSError as obstacle:
        return f"cannot read {path}: {obstacle.strerror}"
    if start.startswith(b"version https://git-lfs"):
        return f"{path} is a Git LFS pointer: run `git lfs pull`"
    return f"{path} is truncated or damaged ({first_line(error)[:200]}): fetch it again"
