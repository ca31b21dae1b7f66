"""Small rules of arithmetic that the kernels share."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def precision_for(dtype: DTypeLike) -> jax.lax.Precision:
    """TPUs and GPUs round the operands of a float32 product unless it asks for HIGHEST."""
    is_float32 = jnp.dtype(dtype) == jnp.float32
    return jax.lax.Precision.HIGHEST if is_float32 else jax.lax.Precision.DEFAULT


def einsum(formula: str, left: jax.Array, right: jax.Array) -> jax.Array:
    """An einsum of two arrays of one dtype, summed and returned in float32."""

    def direct(left: jax.Array, right: jax.Array) -> jax.Array:
        precision = precision_for(left.dtype)
        return jnp.einsum(
            formula, left, right, precision=precision, preferred_element_type=jnp.float32
        )

    # XLA's CPU back end lacks some 16-bit products with a float32 result.
    def widened(left: jax.Array, right: jax.Array) -> jax.Array:
        return direct(left.astype(jnp.float32), right.astype(jnp.float32))

    return jax.lax.platform_dependent(left, right, cpu=widened, default=direct)


def pad_axis(array: jax.Array, axis: int, size: int) -> jax.Array:
    """Appends zeros along `axis` until it has `size` entries."""
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, size - array.shape[axis])
    return jnp.pad(array, widths)


def tensor_core_operand(dtype: DTypeLike) -> tuple[np.dtype, int]:
    """The type that a GPU's tensor cores take for `dtype`, and how many of them add up to one."""
    return (jnp.dtype("bfloat16"), 3) if jnp.dtype(dtype) == jnp.float32 else (jnp.dtype(dtype), 1)


def split(values: jax.Array, dtype: DTypeLike) -> list[jax.Array]:
    """Float32 `values` as the tensor cores take `dtype`: parts that add up, the largest first."""
    (operand, parts), pieces = tensor_core_operand(dtype), []
    for _ in range(parts - 1):
        # Cut off by its bits, because XLA may drop a conversion that is converted back.
        bits = jax.lax.bitcast_convert_type(values, jnp.int32) & -(2**16)
        top = jax.lax.bitcast_convert_type(bits, jnp.float32)
        pieces.append(top.astype(operand))
        values = values - top
    return [*pieces, values.astype(operand)]
