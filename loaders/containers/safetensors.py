"""Safetensors files."""

import functools
import json
import math
from collections.abc import Iterator
from pathlib import Path

import ml_dtypes  # noqa: F401  Teaches NumPy the names of the narrow floats.
import numpy as np
from safetensors import safe_open

from jax_engine.loaders.containers.damage import reading
from jax_engine.loaders.tensors import Tensor

_DTYPES = {
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


def open_safetensors(path: Path) -> Iterator[tuple[str, Tensor]]:
    # The library checks the header. We do the reading, because it cannot give NumPy an FP8 array.
    with reading(path), safe_open(path, framework="numpy"), path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    header.pop("__metadata__", None)
    for name, entry in header.items():
        shape, dtype = tuple(entry["shape"]), _DTYPES.get(entry["dtype"], entry["dtype"])
        read = functools.partial(_read, path, start + entry["data_offsets"][0], shape, dtype)
        yield name, Tensor(shape, dtype, path, read)


def _read(
    path: Path, offset: int, shape: tuple[int, ...], dtype: str, index: tuple[slice, ...]
) -> np.ndarray:
    # Mapped for each read: a file that stays mapped counts as the process's memory.
    with reading(path):
        flat = np.memmap(path, dtype, "r", offset, math.prod(shape))
    return np.asarray(np.asarray(flat).reshape(shape)[index])
