"""Quantizes a dense checkpoint while it loads, by rounding to the nearest code."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from jax_engine.errors import ModelError
from jax_engine.loaders.containers.tensors import Tensors
from jax_engine.loaders.matrices import DenseMatrix, Matrix, ModuleTensors
from jax_engine.loaders.quantization.scheme import Scheme
from jax_engine.models_flax.config import Config
from jax_engine.models_flax.spec import ModelSpec
from jax_engine.pallas_kernels.matmul.quantization import CodedMatrix, Quantization

LAYOUTS = {
    "int8": Quantization("int8"),
    "int4": Quantization("int4", 64, "point"),
    "fp8": Quantization("fp8"),
}


class Rounding(Scheme):
    """Round-to-nearest (RTN) quantization, for the `quantization` option."""

    def __init__(self, settings: Config, spec: ModelSpec) -> None:
        super().__init__(settings, spec)
        self.method = settings.text("method")

    def layout(self, module: str) -> Quantization:
        return LAYOUTS[self.method]

    def stored_layout(self, module: str, tensors: Tensors) -> Quantization | None:
        return self.expected_layout(module)

    def open(self, module: ModuleTensors, layout: Quantization) -> "_Rounded":
        is_transposed, shape = self.spec.names.transposed, (module.outputs, module.inputs)
        tensor = module.take("weight", shape[::-1] if is_transposed else shape)
        return _Rounded(module, layout, DenseMatrix(tensor, is_transposed))


@dataclass(frozen=True)
class _Rounded(Matrix):
    """A dense matrix that is quantized as it is read."""

    module: ModuleTensors
    layout: Quantization
    dense: DenseMatrix

    def read(self, rows: slice, columns: slice) -> CodedMatrix:
        # Whole groups are rounded, so that the codes are the same on every mesh.
        size = self.layout.group_size or self.module.inputs
        start = columns.start // size * size
        stop = min(columns.stop + -columns.stop % size, self.module.inputs)
        weights = self.dense.read(rows, slice(start, stop)).astype(np.float32, order="C")
        if padding := -weights.shape[1] % size:
            weights = np.pad(weights, [(0, 0), (0, padding)])
        if not np.isfinite(weights).all():
            raise ModelError(f"tensor {self.module.name}.weight has NaN or infinity in it")
        round_groups = _round_asymmetric if self.layout.zeros == "point" else _round_symmetric
        codes, words = round_groups(self.layout, weights.reshape(len(weights), -1, size))
        own = codes.reshape(len(weights), -1)[:, columns.start - start : columns.stop - start]
        return CodedMatrix(own, words[..., 0])


def _round_symmetric(layout: Quantization, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`groups` is [rows, groups, size]. The largest weight of each takes the largest code."""
    largest = 448 if layout.codes == "fp8" else 127
    scales = _nonzero(abs(groups).max(axis=2, keepdims=True) / largest)
    groups /= scales
    if layout.codes == "fp8":
        return groups.astype(ml_dtypes.float8_e4m3fn).view(np.uint8), layout.group_words(scales)
    return (np.rint(groups, groups) + 128).astype(np.uint8), layout.group_words(scales)


def _round_asymmetric(layout: Quantization, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The codes span each group's range, and one of them is zero."""
    top = (1 << layout.bits) - 1
    low = groups.min(axis=2, keepdims=True, initial=0)
    scales = _nonzero((groups.max(axis=2, keepdims=True, initial=0) - low) / top)
    zeros = np.rint(-low / scales)
    codes = np.clip(np.rint(groups / scales) + zeros, 0, top)
    return codes.astype(np.uint8), layout.group_words(scales, zeros)


def _nonzero(scales: np.ndarray) -> np.ndarray:
    return np.maximum(scales, np.finfo(np.float32).tiny)
