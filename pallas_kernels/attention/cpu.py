"""Attention in C++, over pages in place (see cpu/src/attention.inc)."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jax_engine.pallas_kernels.attention.interface import AttentionKernel, RaggedLayout
from jax_engine.pallas_kernels.cpu import library
from jax_engine.pallas_kernels.numerics import round_up

PAGE_MULTIPLE = library.PANEL


@dataclass(frozen=True, kw_only=True)
class CpuAttention(AttentionKernel):
    instruction_set: str

    def __post_init__(self) -> None:
        if self.page_size % PAGE_MULTIPLE:
            raise ValueError(f"page_size must be a multiple of {PAGE_MULTIPLE}")

    @property
    def name(self) -> str:
        return f"cpu ({self.instruction_set})"

    def page_format(self) -> jax.ShapeDtypeStruct:
        elements = self.page_size * round_up(self.head_dim, library.STRIP)
        words = elements // library.per_word(self.dtype)
        return jax.ShapeDtypeStruct((2, words), library.word_dtype(self.dtype))

    def __call__(
        self,
        queries: jax.Array,
        keys: jax.Array,
        values: jax.Array,
        pool: jax.Array,
        layer: jax.Array,
        layout: RaggedLayout,
        window: jax.Array,
    ) -> tuple[jax.Array, jax.Array]:
        results = (
            jax.ShapeDtypeStruct(queries.shape, jnp.float32),
            jax.ShapeDtypeStruct(pool.shape, pool.dtype),
        )
        out, pool = jax.ffi.ffi_call(library.ATTENTION, results, input_output_aliases={3: 1})(
            queries,
            keys,
            values,
            pool,
            layer,
            window,
            layout.num_seqs,
            layout.query_starts,
            layout.kv_lens,
            layout.page_table,
            isa=self.instruction_set,
            page_size=np.int64(self.page_size),
            scale=np.float32(self.scale),
            soft_cap=np.float32(self.soft_cap or 0),
        )
        return out, pool
