"""The C++ product, on weights packed in panels (see cpu/src/kernels.h)."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jax_engine.pallas_kernels.cpu import library
from jax_engine.pallas_kernels.cpu.library import PANEL, STRIP
from jax_engine.pallas_kernels.numerics import ceil_div, pad_axis, round_up


@dataclass(frozen=True)
class CpuMatmul:
    dtype: np.dtype
    instruction_set: str

    @property
    def name(self) -> str:
        return f"cpu ({self.instruction_set})"

    def packed_format(self, outputs: int, inputs: int) -> jax.ShapeDtypeStruct:
        panels = round_up(outputs, STRIP) // PANEL
        words = ceil_div(inputs, library.per_word(self.dtype))
        return jax.ShapeDtypeStruct((panels, words, PANEL), library.word_dtype(self.dtype))

    def pack(self, matrix: np.ndarray) -> np.ndarray:
        packed = self.packed_format(*matrix.shape)
        panels, words, _ = packed.shape
        padded_shape = (panels * PANEL, words * library.per_word(self.dtype))
        if matrix.shape != padded_shape:
            matrix = np.pad(matrix, [(0, padded_shape[i] - matrix.shape[i]) for i in (0, 1)])
        rows = np.ascontiguousarray(matrix, self.dtype).view(packed.dtype)
        return rows.reshape(panels, PANEL, words).swapaxes(1, 2)

    def matmul(
        self, x: jax.Array, stack: jax.Array, layer: jax.Array, live_rows: jax.Array, outputs: int
    ) -> jax.Array:
        _, panels, words, _ = stack.shape
        x = pad_axis(x.astype(jnp.float32), 1, words * library.per_word(self.dtype))
        result = jax.ShapeDtypeStruct((x.shape[0], panels * PANEL), jnp.float32)
        call = jax.ffi.ffi_call(library.MATMUL, result)
        return call(x, stack, layer, live_rows, isa=self.instruction_set)[:, :outputs]

    def take_rows(self, stack: jax.Array, ids: jax.Array, inputs: int) -> jax.Array:
        words = stack[0, ids // PANEL, :, ids % PANEL]
        rows = jax.lax.bitcast_convert_type(words, self.dtype).reshape(ids.shape[0], -1)
        return rows[:, :inputs].astype(jnp.float32)
