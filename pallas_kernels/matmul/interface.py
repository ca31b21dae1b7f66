"""What a matrix product kernel provides."""

from typing import Protocol

import jax
import numpy as np


class MatmulKernel(Protocol):
    """Multiplies by weights that were packed once, at load, in a layout of the kernel's choice."""

    @property
    def name(self) -> str: ...

    def packed_format(self, outputs: int, inputs: int) -> jax.ShapeDtypeStruct:
        """The shape and dtype that `pack` gives to a matrix of this size."""

    def pack(self, matrix: np.ndarray) -> np.ndarray:
        """Packs `matrix` [outputs, inputs], on the host."""

    def matmul(
        self,
        x: jax.Array,  # [rows, inputs]
        stack: jax.Array,  # [layers, *packed]
        layer: jax.Array,  # []
        live_rows: jax.Array,  # []
        outputs: int,
    ) -> jax.Array:  # [rows, outputs] float32
        """`x @ matrix.T`. Rows from `live_rows` on are padding, which a kernel may skip."""

    def take_rows(
        self,
        stack: jax.Array,  # [1, *packed]
        ids: jax.Array,  # [rows]
        inputs: int,
    ) -> jax.Array:  # [rows, inputs] float32
        """`matrix[ids]`, so that a tied embedding and head share one array."""
