"""Attention in C++, over pages in place (see cpu/src/attention.inc)."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jax_engine.pallas_kernels.attention.interface import (
    NO_BIAS,
    AttentionKernel,
    AttentionMetadata,
    KVCache,
    NewTokens,
    ScoreBias,
)
from jax_engine.pallas_kernels.cpu import library
from jax_engine.pallas_kernels.numerics import round_up

PAGE_MULTIPLE = library.PANEL


@dataclass(frozen=True, kw_only=True)
class CpuAttention(AttentionKernel):
    """Paged attention as an XLA custom call."""

    instruction_set: str

    def __post_init__(self) -> None:
        if self.page_size % PAGE_MULTIPLE:
            raise ValueError(f"page_size must be a multiple of {PAGE_MULTIPLE}")

    @property
    def name(self) -> str:
        return f"cpu ({self.instruction_set})"

    def page_formats(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        elements = self.page_size * round_up(self.head_dim, library.STRIP)
        if self.codes is not None:
            return (
                jax.ShapeDtypeStruct((self.num_stored, elements // 4 + self.page_size), jnp.uint32),
            )
        words = elements // library.per_word(self.dtype)
        return (jax.ShapeDtypeStruct((self.num_stored, words), library.word_dtype(self.dtype)),)

    def empty_pages(self, pages: jax.ShapeDtypeStruct) -> jax.Array:
        # Zeroing takes a second for each GiB. The side effect keeps XLA from merging two.
        return jax.ffi.ffi_call(library.RESERVE, pages, has_side_effect=True)()

    def __call__(
        self,
        queries: jax.Array,
        new: NewTokens | None,
        kv_cache: KVCache,
        layer: jax.Array,
        metadata: AttentionMetadata,
        window: jax.Array,
        bias: ScoreBias = NO_BIAS,
    ) -> tuple[jax.Array, KVCache]:
        [pages] = kv_cache
        nothing = jnp.zeros((0, pages.shape[2], self.head_dim), jnp.float32)
        results = (
            jax.ShapeDtypeStruct((*queries.shape[:2], self.value_dim), jnp.float32),
            jax.ShapeDtypeStruct(pages.shape, pages.dtype),
        )
        out, pages = jax.ffi.ffi_call(library.ATTENTION, results, input_output_aliases={3: 1})(
            queries,
            *(*(new or ()), nothing, nothing)[:2],
            pages,
            layer,
            window,
            metadata.num_seqs,
            metadata.query_starts,
            metadata.kv_lens,
            metadata.page_table,
            jnp.zeros(0, jnp.int32) if metadata.ends is None else metadata.ends,
            *(nothing if each is None else each for each in bias),
            isa=self.instruction_set,
            dtype=self.dtype.name,
            codes=self.codes or "",
            causal=np.int64(self.causal),
            is_latent=np.int64(self.latent_dim is not None),
            page_size=np.int64(self.page_size),
            scale=np.float32(self.scale),
            soft_cap=np.float32(self.soft_cap or 0),
        )
        return out, (pages,)
