"""The matmul that every kernel is tested against."""

import ml_dtypes
import numpy as np

from jax_engine.pallas_kernels.matmul.quantization import (
    SCALE_TYPES,
    TABLES,
    CodedMatrix,
    Quantization,
)


def matmul(
    x: np.ndarray,  # [rows, inputs]
    matrix: np.ndarray,  # [outputs, inputs]
) -> np.ndarray:  # [rows, outputs] float64
    return x.astype(np.float64) @ matrix.astype(np.float64).T


def dequantize(
    quantization: Quantization,
    codes: np.ndarray,  # [outputs, inputs] uint8
    scales: np.ndarray,  # [outputs, groups]
    zeros: np.ndarray | None,  # [outputs, groups]
) -> np.ndarray:  # [outputs, inputs] float64
    group = np.arange(codes.shape[1]) // (quantization.group_size or codes.shape[1])
    if quantization.codes == "fp8":
        values = codes.view(ml_dtypes.float8_e4m3fn).astype(np.float64)
    elif quantization.codes in TABLES:
        values = np.array(TABLES[quantization.codes])[codes]
    elif zeros is not None and quantization.zeros == "point":
        values = codes.astype(np.float64) - zeros[:, group]
    else:
        values = codes - 2.0 ** (quantization.bits - 1)
    offsets = zeros[:, group] if zeros is not None and quantization.zeros == "offset" else 0
    return values * scales[:, group].astype(np.float64) + offsets


def weights_of(quantization: Quantization, matrix: CodedMatrix) -> np.ndarray:
    """The same, from the groups' words."""
    words, mask = matrix.groups, np.uint32((1 << quantization.bits) - 1)
    scales, zeros = words, None
    if quantization.zeros == "point":
        scales, zeros = words & ~mask, words & mask
    elif quantization.zeros == "offset":
        scales, zeros = words >> 16 << 16, (words << 16).view(np.float32)
    if matrix.factors is None:
        return dequantize(quantization, matrix.codes, scales.view(np.float32), zeros)
    small = words.astype(np.uint8).view(SCALE_TYPES[quantization.scales]).astype(np.float64)
    return dequantize(quantization, matrix.codes, small * matrix.factors, None)
