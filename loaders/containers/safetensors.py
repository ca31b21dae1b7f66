"""Safetensors files."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  Teaches NumPy the names of the narrow floats.
import numpy as np
from safetensors import safe_open

from jax_engine.loaders.containers.tensors import Tensor, reading

_DTYPES = {
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


def open_safetensors(path: Path) -> Iterator[tuple[str, Tensor]]:
    yield from ((name, tensor) for name, (tensor, _) in read_header(path).items())


def read_header(path: Path) -> dict[str, tuple[Tensor, int]]:
    """Each tensor, and where it starts in the file."""
    # The library checks the header. We do the reading, because it cannot give NumPy an FP8 array.
    with reading(path), safe_open(path, framework="numpy"), path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)
        # Its check also passes entries in forms that the format does not have.
        return {name: _tensor(path, file.tell(), entry) for name, entry in header.items()}


def _tensor(path: Path, start: int, entry: dict[str, Any]) -> tuple[Tensor, int]:
    shape, dtype = tuple(entry["shape"]), _DTYPES.get(entry["dtype"], entry["dtype"])
    offset = start + entry["data_offsets"][0]

    def read(index: tuple[slice, ...]) -> np.ndarray:
        # Mapped for each read: a file that stays mapped counts as the process's memory.
        with reading(path):
            whole = np.asarray(np.memmap(path, dtype, "r", offset, math.prod(shape))).reshape(shape)
        return np.asarray(whole[index])

    return Tensor(shape, dtype, path, read), offset
