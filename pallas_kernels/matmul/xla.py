"""XLA's own product, on weights laid out as the checkpoint has them."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jax_engine.pallas_kernels.numerics import ceil_div, product


@dataclass(frozen=True)
class XlaMatmul:
    """For accelerators, which fuse the choice of a layer into the product."""

    dtype: np.dtype
    name = "xla"

    def packed_format(self, outputs: int, inputs: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((outputs, inputs), self.dtype)

    def pack(self, matrix: np.ndarray) -> np.ndarray:
        return matrix.astype(self.dtype, copy=False)

    def matmul(
        self, x: jax.Array, stack: jax.Array, layer: jax.Array, live_rows: jax.Array, outputs: int
    ) -> jax.Array:
        matrix = jax.lax.dynamic_index_in_dim(stack, layer, keepdims=False)
        return product("ri,oi->ro", x.astype(self.dtype), matrix)

    def take_rows(self, stack: jax.Array, ids: jax.Array, inputs: int) -> jax.Array:
        return stack[0, ids].astype(jnp.float32)


@dataclass(frozen=True)
class SlicedXlaMatmul:
    """For a CPU without the C++ library.

    There XLA copies whatever it slices out of the stack, and widens a whole 16-bit float array to
    slice it. So the weights are stored as integers, and are sliced in pieces that fit the cache.
    """

    dtype: np.dtype
    piece_elements: int = 2**18
    name = "xla"

    def packed_format(self, outputs: int, inputs: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((outputs, inputs), f"uint{8 * self.dtype.itemsize}")

    def pack(self, matrix: np.ndarray) -> np.ndarray:
        return matrix.astype(self.dtype, copy=False).view(self.packed_format(*matrix.shape).dtype)

    def matmul(
        self, x: jax.Array, stack: jax.Array, layer: jax.Array, live_rows: jax.Array, outputs: int
    ) -> jax.Array:
        rows, inputs = x.shape
        pieces = ceil_div(outputs, max(64, self.piece_elements // inputs))
        width = ceil_div(outputs, pieces)

        def multiply(index: jax.Array, out: jax.Array) -> jax.Array:
            start = jnp.minimum(index * width, outputs - width)
            piece = jax.lax.dynamic_slice_in_dim(stack, layer, 1)
            piece = jax.lax.dynamic_slice_in_dim(piece[0], start, width)
            result = product("ri,oi->ro", x, self._widen(piece))
            return jax.lax.dynamic_update_slice_in_dim(out, result, start, axis=1)

        return jax.lax.fori_loop(0, pieces, multiply, jnp.zeros((rows, outputs), jnp.float32))

    def take_rows(self, stack: jax.Array, ids: jax.Array, inputs: int) -> jax.Array:
        return self._widen(stack[0, ids])

    def _widen(self, bits: jax.Array) -> jax.Array:
        return jax.lax.bitcast_convert_type(bits, self.dtype).astype(jnp.float32)
