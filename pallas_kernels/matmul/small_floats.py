"""Widens 4-bit and 8-bit floats, with integer arithmetic that every TPU and GPU has."""

import jax
import jax.numpy as jnp

from jax_engine.pallas_kernels.matmul.quantization import Scales
from jax_engine.pallas_kernels.numerics import as_float


def signed(words: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(words, jnp.int32)


def e4m3_values(at_top: jax.Array) -> jax.Array:
    """From the top byte of each int32."""
    size = at_top >> 4 & 0x07F00000  # The exponent and mantissa, in float32's places.
    normal = as_float(size + (120 << 23))
    # A TPU flushes subnormal floats, so these are made from normal ones.
    value = jnp.where(size < 1 << 23, 2 * normal - 2.0**-6, normal)
    value = jnp.where(size == 0x07F00000, jnp.nan, value)
    return as_float(signed(value) | at_top & -(2**31))


def e2m1_values(at_top: jax.Array) -> jax.Array:
    """From the top four bits of each int32."""
    normal = as_float((at_top >> 6 & 0x01C00000) + (126 << 23))
    return as_float(signed(jnp.minimum(normal, 2 * normal - 1)) | at_top & -(2**31))


def scale_words(
    kind: Scales,
    packed: jax.Array,  # Words of four 8-bit scales.
    place: jax.Array | int,  # Which of the four.
    factors: jax.Array,  # Their outputs' words.
) -> jax.Array:
    """The groups' words as they are with float32 scales. The three arrays broadcast together."""
    at_top = signed(packed) << 24 - 8 * place
    values = as_float(at_top >> 1 & 0x7F800000) if kind == "e8m0" else e4m3_values(at_top)
    return jax.lax.bitcast_convert_type(values * as_float(factors), packed.dtype)
