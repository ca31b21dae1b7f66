"""Granite: a Llama with a multiplier on its embedding, attention, residuals and logits."""

from dataclasses import dataclass, replace

import jax

from jax_engine.models_flax.config import Config
from jax_engine.models_flax.context import LayerContext, Scope
from jax_engine.models_flax.families.common import read_model
from jax_engine.models_flax.families.llama import layer_with_biases
from jax_engine.models_flax.layers.embedding import EmbeddingSpec
from jax_engine.models_flax.spec import Layer, LayerSpec, ModelSpec
from jax_engine.pallas_kernels.attention.interface import KVCache


@dataclass(frozen=True, kw_only=True)
class GraniteLayerSpec(LayerSpec):
    """The settings of `GraniteLayer`."""

    multiplier: float


class GraniteLayer(Layer):
    """Llama's layer, with each block's output scaled before it is added."""

    def __init__(self, scope: Scope, spec: GraniteLayerSpec) -> None:
        super().__init__(scope, spec)
        self.multiplier = spec.multiplier

    def __call__(
        self, x: jax.Array, kv_cache: KVCache, context: LayerContext
    ) -> tuple[jax.Array, KVCache]:
        attended, kv_cache = self.attention(self.attention_norm(x), kv_cache, context)
        x += self.multiplier * attended
        x += self.multiplier * self.mlp(self.mlp_norm(x), context)
        return x, kv_cache


def granite(config: Config) -> ModelSpec:
    usual = layer_with_biases(config, scale=config.number("attention_multiplier", 1))
    multiplier = config.number("residual_multiplier", 1)
    layer = GraniteLayerSpec(**vars(replace(usual, module=GraniteLayer)), multiplier=multiplier)
    return read_model(
        config,
        [layer] * config.size("num_hidden_layers"),
        embedding=EmbeddingSpec(scale=config.number("embedding_multiplier", 1)),
        logit_scale=1 / config.number("logits_scaling", 1),
    )
