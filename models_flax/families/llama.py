"""Llama 2 and 3, Mistral and Mixtral. Qwen, Phi and GPT-2 have the same forward pass."""

from dataclasses import replace
from typing import Any

import jax

from jax_engine.models_flax.config import Config
from jax_engine.models_flax.context import LayerContext
from jax_engine.models_flax.families import common
from jax_engine.models_flax.layers.mlp import MoeSpec
from jax_engine.models_flax.names import Names
from jax_engine.models_flax.rope import read_rope, rope_settings
from jax_engine.models_flax.spec import Layer, LayerSpec, ModelSpec
from jax_engine.pallas_kernels.attention.interface import KVCache

_MISTRAL_DEFAULTS = {"num_key_value_heads": 8, "max_position_embeddings": 131_072}


class LlamaLayer(Layer):
    """A pre-norm decoder layer: attention, then the MLP, each added to the residual stream."""

    def __call__(
        self,
        x: jax.Array,  # [tokens, hidden]
        kv_cache: KVCache,
        context: LayerContext,
    ) -> tuple[jax.Array, KVCache]:
        attended, kv_cache = self.attention(self.attention_norm(x), kv_cache, context)
        x += attended
        x += self.mlp(self.mlp_norm(x), context)
        return x, kv_cache


def llama_layer(config: Config, **attention_differences: Any) -> LayerSpec:
    attention = common.read_attention(config, **attention_differences)
    rope = read_rope(rope_settings(config), attention.head_dim, common.max_positions(config))
    return LayerSpec(module=LlamaLayer, mixer=attention, mlp=common.read_mlp(config), rope=rope)


def llama(config: Config) -> ModelSpec:
    layer = llama_layer(config, **common.attention_biases(config))
    layer = replace(layer, mlp=common.read_mlp(config, bias=config.flag("mlp_bias", False)))
    return common.read_model(config, [layer] * config.size("num_hidden_layers"))


def mistral(config: Config) -> ModelSpec:
    config = config.with_defaults(sliding_window=4096, **_MISTRAL_DEFAULTS)
    layers = common.with_windows(config, llama_layer(config), lambda _: True)
    return common.read_model(config, layers)


def mixtral(config: Config) -> ModelSpec:
    config = config.with_defaults(rope_theta=1e6, rms_norm_eps=1e-5, **_MISTRAL_DEFAULTS)
    moe = MoeSpec(
        expert=common.read_mlp(config),
        num_experts=config.size("num_local_experts", 8),
        top_k=config.size("num_experts_per_tok", 2),
    )
    names = Names(
        router="block_sparse_moe.gate",
        expert="block_sparse_moe.experts.{}.",
        expert_gate_up=("w1", "w3"),
        expert_down="w2",
    )
    layers = common.with_windows(config, replace(llama_layer(config), mlp=moe), lambda _: True)
    return common.read_model(config, layers, names=names)
