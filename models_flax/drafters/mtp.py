"""The multi-token prediction head in Qwen3.5's, DeepSeek's and GLM's checkpoints."""

import re
from dataclasses import replace

import jax
import jax.numpy as jnp

from jax_engine.errors import InvalidInputError
from jax_engine.models_flax.context import BuildContext, ModelInputs
from jax_engine.models_flax.decoder import Decoder
from jax_engine.models_flax.drafters.base import Drafter
from jax_engine.models_flax.layers.basic import Linear, Norm
from jax_engine.models_flax.names import MtpNames
from jax_engine.models_flax.params.weights import bind
from jax_engine.models_flax.spec import DrafterSpec, ModelSpec
from jax_engine.pallas_kernels.attention.interface import KVCache


class MtpSpec(DrafterSpec):
    """One more of the target's attention layers."""

    def build(self, context: BuildContext) -> "Mtp":
        assert self.names.mtp is not None
        return Mtp(self, context, self.names.mtp)


def read_mtp(target: ModelSpec) -> MtpSpec:
    if (own := target.names.mtp) is None:
        raise InvalidInputError(
            "speculative_config's method 'mtp' needs a model of the Qwen3.5, Qwen3-Next, "
            "DeepSeek-V3 or GLM-4 families"
        )
    # A checkpoint may have more such layers, and copies of the target's embedding and head.
    body, modules = own.body or target.names.body, [*vars(own).values()][1:]
    used = "|".join(re.escape((own.body or "") + each) for each in modules)
    names = replace(
        target.names,
        body=body,
        layer=own.layer,
        dense=(*target.names.dense, own.projection),
        unused=(rf"^(?!(.*\.)?({used}))", r"shared_head\.head\.", r"embed_tokens\."),
    )
    layer = next(each for each in reversed(target.layers) if each.rope)
    return MtpSpec(**vars(replace(target, layers=(layer,), names=names, tied_head=True)))


class Mtp(Drafter):
    """It uses the target's embedding and head, and its one layer serves every depth."""

    def __init__(self, spec: MtpSpec, context: BuildContext, names: MtpNames) -> None:
        super().__init__(spec, context)
        body = spec.scope(context, spec.names.body)
        self.embedding_norm = Norm(body, names.embedding_norm)
        self.hidden_norm = Norm(body, names.hidden_norm)
        self.projection = Linear(body, [names.projection], [body.hidden], body.hidden.scaled(2))
        self.norm = Norm(body, names.final_norm)

    def draft(
        self,
        target: Decoder,
        inputs: ModelInputs,
        previous: jax.Array | None,
        kv_caches: tuple[KVCache, ...],
    ) -> tuple[jax.Array, tuple[KVCache, ...]]:
        assert previous is not None
        embedding, own = bind((target.embedding, self), 0, inputs.metadata.num_tokens)
        pair = own.embedding_norm(embedding(inputs)), own.hidden_norm(previous)
        out = self.run_layers(own.projection(jnp.concatenate(pair, axis=1)), inputs, kv_caches)
        return own.norm(out.hidden), out.kv_caches

    def logits(self, target: Decoder, hidden: jax.Array, count: jax.Array) -> jax.Array:
        return bind(target.output_head, 0, count)(hidden)
