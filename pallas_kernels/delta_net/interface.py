"""What a Gated DeltaNet kernel provides. `reference.py` has the mathematics."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from jax_engine.pallas_kernels.attention.interface import AttentionMetadata, KVCache


class StatePages(NamedTuple):
    """Where a step's states come from and go. -1 is no page.

    A sequence may write the page that it reads, as its last. No other sequence writes that page.
    """

    sources: jax.Array  # [tokens]: the state before the token's sequence's first, or else zeros
    targets: jax.Array  # [tokens]: for the state after the token


class DeltaInputs(NamedTuple):
    """One layer's inputs, in float32."""

    mixed: jax.Array  # [tokens, key_heads, channels]: a query, a key, and the group's values
    conv: jax.Array  # [conv_width, key_heads, channels]: oldest first
    log_decay: jax.Array  # [tokens, key_heads, group]
    beta: jax.Array  # [tokens, key_heads, group]


@dataclass(frozen=True, kw_only=True)
class DeltaNetKernel(ABC):
    """The convolution and the gated delta rule, over a ragged batch. A layer sets the sizes."""

    key_dim: int = 1
    value_dim: int = 1
    group: int = 1  # Value heads for each key head.
    conv_width: int = 2

    @property
    def channels(self) -> int:
        return 2 * self.key_dim + self.group * self.value_dim

    @abstractmethod
    def page_formats(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        """Of one key head: the convolution's last inputs, and the recurrent state."""

    def temporaries(self, tokens: int, seqs: int) -> float:
        """How many float32 values it holds at once for each token and key head."""
        return 0

    def prepare(self, metadata: AttentionMetadata, pages: StatePages) -> Any:
        """Work that is done once for a step. A call finds the result in `metadata.schedule`."""
        return pages

    @abstractmethod
    def __call__(
        self,
        inputs: DeltaInputs,
        cache: KVCache,
        layer: jax.Array,  # []
        metadata: AttentionMetadata,
    ) -> tuple[jax.Array, KVCache]:
        """Returns the output [tokens, key_heads, group, value_dim], and the new cache.

        No NaN in unused memory, in padding or in another sequence reaches a sequence's output.
        """
