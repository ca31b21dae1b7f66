"""Quantizes a dense checkpoint while it loads, with no calibration data."""

from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

from jax_engine.errors import ModelError
from jax_engine.loaders.containers.tensors import Tensors
from jax_engine.loaders.matrices import DenseMatrix, Matrix, ModuleTensors
from jax_engine.loaders.quantization.scheme import Scheme
from jax_engine.models_flax.config import Config
from jax_engine.models_flax.spec import ModelSpec
from jax_engine.pallas_kernels.matmul.quantization import CodedMatrix, Quantization

_INT8 = Quantization("int8")
LAYOUTS = {
    "int8": _INT8,
    "int4": Quantization("int4", 64, "point"),
    "fp8": Quantization("fp8"),
    "int8_full": _INT8,
    "int4_mixed": Quantization("int4", 64, "offset"),
}
_WITH_HEAD = ("int8_full", "int4_mixed")
# Guesses for a group: how many steps its range spans, and where between two its middle lies.
_GUESSES = ((15, 0.5), (15.5, 0.25), (15.5, 0.75), (16.5, 0.5))


class Rounding(Scheme):
    """Quantization with no calibration data, for the `quantization` option."""

    def __init__(self, settings: Config, spec: ModelSpec) -> None:
        super().__init__(settings, spec)
        self.method = settings.text("method")

    def layout(self, module: str) -> Quantization:
        is_kept = self.method == "int4_mixed" and self._is_sensitive(module)
        return _INT8 if is_kept else LAYOUTS[self.method]

    def expected_layout(self, module: str) -> Quantization | None:
        if module == self.spec.names.head and self.method in _WITH_HEAD and not self.spec.pooler:
            return _INT8
        return super().expected_layout(module)

    def stored_layout(self, module: str, tensors: Tensors) -> Quantization | None:
        return self.expected_layout(module)

    def open(self, module: ModuleTensors, layout: Quantization) -> "_Rounded":
        names, shape = self.spec.names, (module.outputs, module.inputs)
        is_transposed = names.transposed and module.name != names.head
        if module.name == names.head:
            if self.spec.tied_head:
                module = replace(module, name=names.body + names.embedding)
            rows = module.take("weight").shape[:1]  # A table may have spare ones.
            shape = max((*rows, module.outputs)), module.inputs
        tensor = module.take("weight", shape[::-1] if is_transposed else shape)
        return _Rounded(module, layout, DenseMatrix(tensor, is_transposed))

    def _is_sensitive(self, module: str) -> bool:
        """Keys and values are small. Early MLPs and the last one have massive activations."""
        names, count = self.spec.names, len(self.spec.layers)
        down = names.down, names.expert_down
        early = tuple(map(names.layer_prefix, range(count // 8)))
        return (
            module.endswith(names.qkv[1:])
            or (module.startswith(early) and module.endswith(down))
            or (
                module.startswith(names.layer_prefix(count - 1))
                and module.endswith((*down, *names.gate_up, *names.expert_gate_up))
            )
        )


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
        ways = {"none": _round_symmetric, "point": _round_asymmetric, "offset": _fit}
        codes, words = ways[self.layout.zeros](self.layout, weights.reshape(len(weights), -1, size))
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


def _fit(layout: Quantization, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rounds by each guess, fits a scale and an offset by least squares, and keeps the best."""
    middle = 1 << layout.bits - 1
    weights = np.ascontiguousarray(np.moveaxis(groups, 2, 0))  # NumPy is slow along short rows.

    def nearest(scales: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        codes = (weights - offsets) / _nonzero(scales)
        return np.rint(codes, codes).clip(-middle, middle - 1, codes)

    def mean(values: np.ndarray) -> np.ndarray:
        return sum(values[1:], values[0]) / len(values)  # In one order for any shape of piece.

    low, high, center = weights.min(axis=0), weights.max(axis=0), mean(weights)
    centered, fits = weights - center, []
    for steps, place in _GUESSES:
        codes = nearest(step := (high - low) / steps, (high + low) / 2 + place * step)
        average, covariance = mean(codes), mean(centered * codes)
        scales = covariance / np.maximum(mean(codes * codes) - average**2, 1e-6)
        fits.append((scales * covariance, scales, center - scales * average))
    explained, *fitted = np.swapaxes(fits, 0, 1)
    best = (np.take_along_axis(each, explained.argmax(axis=0)[None], 0)[0] for each in fitted)
    scales, offsets = (each.astype(ml_dtypes.bfloat16).astype(np.float32) for each in best)
    codes = np.moveaxis((nearest(scales, offsets) + middle).astype(np.uint8), 0, 2)
    return codes, layout.group_words(scales[..., None], offsets[..., None])


def _nonzero(scales: np.ndarray) -> np.ndarray:
    return np.maximum(scales, np.finfo(np.float32).tiny)
