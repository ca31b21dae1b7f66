"""The product that every kernel is tested against."""

import numpy as np


def matmul(
    x: np.ndarray,  # [rows, inputs]
    matrix: np.ndarray,  # [outputs, inputs]
) -> np.ndarray:  # [rows, outputs] float64
    return x.astype(np.float64) @ matrix.astype(np.float64).T
