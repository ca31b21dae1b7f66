"""A smaller model with the target's vocabulary."""

from dataclasses import replace

import jax

from jax_engine.models_flax.context import BuildContext, ModelInputs
from jax_engine.models_flax.decoder import Decoder
from jax_engine.models_flax.drafters.base import Drafter
from jax_engine.models_flax.params.weights import bind
from jax_engine.models_flax.spec import DrafterSpec
from jax_engine.pallas_kernels.attention.interface import KVCache


class DraftModelSpec(DrafterSpec):
    """The spec of any family, as a drafter."""

    is_head = False

    def build(self, context: BuildContext) -> "DraftModel":
        return DraftModel(self, replace(context, expert_parallel=False))


class DraftModel(Decoder, Drafter):
    """It shares nothing with its target."""

    def draft(
        self,
        target: Decoder,
        inputs: ModelInputs,
        previous: jax.Array | None,
        kv_caches: tuple[KVCache, ...],
    ) -> tuple[jax.Array, tuple[KVCache, ...]]:
        out = self(inputs, kv_caches)
        return out.hidden, out.kv_caches

    def logits(self, target: Decoder, hidden: jax.Array, count: jax.Array) -> jax.Array:
        return bind(self.output_head, 0, count)(hidden)
