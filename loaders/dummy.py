"""Random weights, the same for every mesh, for measuring speed without the real ones."""

import math
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jax_engine.loaders.checkpoint import Checkpoint
from jax_engine.loaders.containers.tensors import Tensor
from jax_engine.loaders.matrices import Matrix
from jax_engine.models_flax.params.specs import Form
from jax_engine.pallas_kernels.matmul.quantization import CodedMatrix, Quantization
from jax_engine.pallas_kernels.numerics import ceil_div


class DummyCheckpoint(Checkpoint):
    """The weights of `load_format="dummy"`."""

    def matrix(self, name: str, shape: tuple[int, ...], form: Form) -> "_RandomMatrix":
        return _RandomMatrix(f"{name}.weight", shape[1], self.layout(name))

    def vector(self, name: str, shape: tuple[int, ...]) -> Tensor:
        is_gain, size = name.endswith((".weight", "scale", "scalar")), math.prod(shape)
        values = (_noise(name, 0, size) - 0.5) * size**-0.5 + is_gain
        return Tensor(shape, "float32", Path(), values.reshape(shape).__getitem__)


@dataclass(frozen=True)
class _RandomMatrix(Matrix):
    """Uniform noise, seeded by the name."""

    name: str
    inputs: int
    layout: Quantization | None

    def read(self, rows: slice, columns: slice) -> np.ndarray | CodedMatrix:
        noise = _noise(self.name, rows.start * self.inputs, rows.stop * self.inputs)
        noise, layout = noise.reshape(-1, self.inputs)[:, columns], self.layout
        if layout is None:
            return (noise - 0.5) * self.inputs**-0.5
        half = 1 << layout.bits - 1
        codes = (noise * 2 * half).astype(np.uint8)
        if layout.codes == "fp8":
            codes &= 0xBF  # Below 2, and never NaN.
        size = layout.group_size or self.inputs
        shape = len(codes), ceil_div(columns.stop, size) - columns.start // size
        scale = 0.5 / math.sqrt(self.inputs) / (half if layout.codes.startswith("int") else 1)
        zeros = {"point": np.full(shape, half), "offset": np.zeros(shape)}.get(layout.zeros)
        return layout.coded(codes, np.full(shape, scale), zeros)


def _noise(name: str, start: int, stop: int) -> np.ndarray:
    """A range of the tensor's uniform numbers. The generator gives two for each step."""
    bits = np.random.PCG64(zlib.crc32(name.encode())).advance(start // 2)
    return np.random.Generator(bits).random(stop - start + start % 2, np.float32)[start % 2 :]
