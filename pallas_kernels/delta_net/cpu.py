"""Gated DeltaNet in C++, over states in place (see cpu/src/delta_net.inc)."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jax_engine.pallas_kernels.attention.interface import AttentionMetadata, KVCache
from jax_engine.pallas_kernels.cpu import library
from jax_engine.pallas_kernels.delta_net.interface import DeltaInputs, DeltaNetKernel
from jax_engine.pallas_kernels.numerics import pad_axis, round_up


@dataclass(frozen=True, kw_only=True)
class CpuDeltaNet(DeltaNetKernel):
    """Gated DeltaNet as an XLA custom call."""

    instruction_set: str

    def page_formats(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        history = self.conv_width - 1, round_up(self.channels, library.PANEL)
        state = self.group, self.key_dim, round_up(self.value_dim, library.STRIP)
        return tuple(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in (history, state))

    def __call__(
        self, inputs: DeltaInputs, cache: KVCache, layer: jax.Array, metadata: AttentionMetadata
    ) -> tuple[jax.Array, KVCache]:
        shapes = (*inputs.beta.shape, self.value_dim), *(each.shape for each in cache)
        results = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
        call = jax.ffi.ffi_call(library.DELTA_NET, results, input_output_aliases={4: 1, 5: 2})
        out, histories, states = call(
            *(pad_axis(each, 2, cache[0].shape[-1]) for each in (inputs.mixed, inputs.conv)),
            inputs.log_decay,
            inputs.beta,
            *cache,
            layer,
            metadata.num_seqs,
            metadata.query_starts,
            *metadata.schedule,
            isa=self.instruction_set,
        )
        return out, (histories, states)
