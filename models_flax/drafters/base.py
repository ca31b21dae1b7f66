"""The interface of a drafter."""

import jax

from jax_engine.models_flax.backbone import Backbone
from jax_engine.models_flax.context import ModelInputs
from jax_engine.models_flax.decoder import Decoder
from jax_engine.pallas_kernels.attention.interface import KVCache


class Drafter(Backbone):
    """Layers with a KV cache of their own, whose hidden states give the target's vocabulary.

    At position p, a head takes token p + 1 and a hidden state of position p: the target's where
    there is one, and after that its own.
    """

    def from_target(self, given: jax.Array, count: jax.Array) -> jax.Array:  # [tokens, hidden]
        """Takes the target's hidden states [tokens, hidden], or its taps [taps, tokens, hidden]."""
        return given

    def draft(
        self,
        target: Decoder,
        inputs: ModelInputs,
        previous: jax.Array | None,  # [tokens, hidden], for a head
        kv_caches: tuple[KVCache, ...],
    ) -> tuple[jax.Array, tuple[KVCache, ...]]:  # [tokens, hidden]
        raise NotImplementedError

    def logits(self, target: Decoder, hidden: jax.Array, count: jax.Array) -> jax.Array:
        """[rows, hidden] -> [rows, vocab], of which `count` rows are used."""
        raise NotImplementedError
