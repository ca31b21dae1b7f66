"""Small rules of arithmetic that the kernels share."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

Array = TypeVar("Array", jax.Array, np.ndarray)


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def precision_for(dtype: DTypeLike) -> jax.lax.Precision:
    """TPUs and GPUs round the operands of a float32 matmul unless it asks for HIGHEST."""
    is_float32 = jnp.dtype(dtype) == jnp.float32
    return jax.lax.Precision.HIGHEST if is_float32 else jax.lax.Precision.DEFAULT


def einsum(formula: str, left: jax.Array, right: jax.Array) -> jax.Array:
    """An einsum of two arrays of one dtype, summed and returned in float32."""

    def direct(left: jax.Array, right: jax.Array) -> jax.Array:
        precision = precision_for(left.dtype)
        return jnp.einsum(
            formula, left, right, precision=precision, preferred_element_type=jnp.float32
        )

    # XLA's CPU back end lacks some 16-bit matmuls with a float32 result.
    def widened(left: jax.Array, right: jax.Array) -> jax.Array:
        return direct(left.astype(jnp.float32), right.astype(jnp.float32))

    return jax.lax.platform_dependent(left, right, cpu=widened, default=direct)


def pad_axis(array: jax.Array, axis: int, size: int) -> jax.Array:
    """Appends zeros along `axis` until it has `size` elements."""
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, size - array.shape[axis])
    return jnp.pad(array, widths)


def pad_to(array: Array, *shape: int) -> Array:
    """Appends zeros along every axis. A NumPy array stays one, and is copied only if it grows."""
    widths = [(0, want - have) for want, have in zip(shape, array.shape, strict=True)]
    return array if array.shape == shape else array.__array_namespace__().pad(array, widths)


def as_float(bits: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(bits, jnp.float32)


def look_up(table: Sequence[Any], is_bit_set: Callable[[int], jax.Array]) -> jax.Array:
    """`table[codes]`, by a tree of selects on the codes' bits, as a kernel's gather is slow."""
    for bit in range(len(table).bit_length() - 1):
        is_set, pairs = is_bit_set(bit), zip(table[::2], table[1::2], strict=True)
        table = [jnp.where(is_set, odd, even) for even, odd in pairs]
    return table[0]


def tensor_core_operand(dtype: DTypeLike) -> tuple[np.dtype, int]:
    """The type that a GPU's tensor cores take for `dtype`, and how many of them add up to one."""
    return (jnp.dtype("bfloat16"), 3) if jnp.dtype(dtype) == jnp.float32 else (jnp.dtype(dtype), 1)


def split(values: jax.Array, dtype: DTypeLike) -> list[jax.Array]:
    """Float32 `values` as the tensor cores take `dtype`: parts that add up, the largest first."""
    (operand, parts), pieces = tensor_core_operand(dtype), []
    for _ in range(parts - 1):
        # Cut off by its bits, because XLA may drop a conversion that is converted back.
        top = as_float(jax.lax.bitcast_convert_type(values, jnp.int32) & -(2**16))
        pieces.append(top.astype(operand))
        values = values - top
    return [*pieces, values.astype(operand)]
