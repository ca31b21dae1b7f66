"""The cutoff in C++, by histogram (see cpu/src/cutoff.inc)."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jax_engine.pallas_kernels.cpu import library


@dataclass(frozen=True)
class CpuCutoff:
    """A `CutoffKernel` as an XLA custom call."""

    instruction_set: str

    def __call__(
        self, logits: jax.Array, min_p: jax.Array, top_k: jax.Array, top_p: jax.Array
    ) -> jax.Array:
        call = jax.ffi.ffi_call(library.CUTOFF, jax.ShapeDtypeStruct(top_p.shape, jnp.float32))
        return call(logits, min_p, top_k, top_p, isa=self.instruction_set)
