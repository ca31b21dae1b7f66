"""What a ragged paged attention kernel provides."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

MAX_HEAD_DIM = 512
NO_WINDOW = 2**30

# An array [layers, pages, kv_heads, *format] for each of a kernel's `page_formats`.
KVCache = tuple[jax.Array, ...]
# Keys and values, each [tokens, kv_heads, head_dim] float32. Latent attention has only keys.
NewTokens = tuple[jax.Array, ...]


class ScoreBias(NamedTuple):
    """Learned terms of the softmax. Neither is scaled or capped."""

    sinks: jax.Array | None = None  # [heads]: the score of one more key, whose value is zero
    # [heads, 2 * reach + 1]: added by the key's position less the query's, clipped to the reach.
    by_distance: jax.Array | None = None


NO_BIAS = ScoreBias()


class AttentionMetadata(NamedTuple):
    """Where a step's tokens belong. All arrays are int32.

    Sequence `s` owns tokens `query_starts[s]:query_starts[s + 1]`, at least one, which are the last
    of its `kv_lens[s]` positions. Values past `num_seqs`, past the last token and past a
    sequence's last page are padding, and may hold anything. A page that lies wholly before a
    sequence's window may be another sequence's.
    """

    num_seqs: jax.Array  # []
    query_starts: jax.Array  # [seqs + 1]
    kv_lens: jax.Array  # [seqs]
    page_table: jax.Array  # [seqs, pages_per_seq]
    token_seqs: jax.Array  # [tokens]
    positions: jax.Array  # [tokens]
    schedule: Any = None  # What the kernel's `prepare` has added.
    # [tokens]: a causal token also sees the positions before its end, as within Gemma's images.
    # Only a `portable` kernel takes it.
    ends: jax.Array | None = None

    @property
    def num_tokens(self) -> jax.Array:
        return self.query_starts[self.num_seqs]

    @property
    def query_lens(self) -> jax.Array:  # [seqs]: zero for padding
        is_live = jnp.arange(len(self.kv_lens)) < self.num_seqs
        return jnp.where(is_live, jnp.diff(self.query_starts), 0)


@dataclass(frozen=True, kw_only=True)
class AttentionKernel(ABC):
    """Attention over a paged KV cache. Each kernel chooses the layout within a page."""

    dtype: np.dtype
    page_size: int
    head_dim: int
    scale: float
    soft_cap: float | None = None
    causal: bool = True  # If not, each token sees its whole sequence.
    two_sided_window: bool = False  # Or, if not causal, a window before it and after it.
    # Latent attention: a value is this many of its key's first features, and is not stored again.
    latent_dim: int | None = None
    # 8-bit pages. FP8 saturates at 448; int8 has a scale for each key and value of each head.
    codes: Literal["fp8", "int8"] | None = None

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    def settings(self) -> dict[str, Any]:
        """The fields that every kernel has."""
        return {field.name: getattr(self, field.name) for field in fields(AttentionKernel)}

    @property
    def value_dim(self) -> int:
        return self.latent_dim or self.head_dim

    @property
    def num_stored(self) -> int:
        """The vectors that a page holds for each token and KV head."""
        return 1 if self.latent_dim else 2

    def page_obstacle(self, multiple: int) -> str | None:
        if self.page_size % multiple:
            return f"block_size {self.page_size} is no multiple of {multiple}"
        return None

    @abstractmethod
    def page_formats(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        """The shapes and dtypes of one KV head of one page."""

    def empty_pages(self, pages: jax.ShapeDtypeStruct) -> jax.Array:
        """A new array of the KV cache. It may hold anything."""
        return jnp.zeros(pages.shape, pages.dtype)

    def portable(self) -> "AttentionKernel":
        """The kernel in plain XLA for the same pages, in case a compiler refuses this one."""
        return self

    def scratch_rows(self, seqs: int, kv_heads: int) -> int:
        """How many rows of partial results it keeps in memory, for the memory plan."""
        return 0

    def prepare(self, metadata: AttentionMetadata, heads: int, kv_heads: int) -> AttentionMetadata:
        """Does once for a step what a call would otherwise do in every layer."""
        return metadata

    @abstractmethod
    def __call__(
        self,
        queries: jax.Array,  # [tokens, kv_heads * group, head_dim] float32
        new: NewTokens | None,
        kv_cache: KVCache,
        layer: jax.Array,  # []
        metadata: AttentionMetadata,
        window: jax.Array,  # []: how many positions a token sees, its own included
        bias: ScoreBias = NO_BIAS,
    ) -> tuple[jax.Array, KVCache]:
        """Stores the `new` keys and values, unless another layer has, then attends.

        Returns the output [tokens, heads, value_dim], zero for padding tokens, and the new cache.
        No NaN in unused memory, in padding or in another sequence reaches a sequence's output.
        """
