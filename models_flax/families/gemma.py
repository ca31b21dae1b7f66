"""Gemma 2 and 3: the text model, which may be part of a multimodal checkpoint."""

from dataclasses import replace
from typing import Any

import jax

from jax_engine.models_flax.config import Config
from jax_engine.models_flax.context import LayerContext, NormSpec, Scope
from jax_engine.models_flax.families import common
from jax_engine.models_flax.families.common import FULL, SLIDING
from jax_engine.models_flax.layers.attention import AttentionSpec
from jax_engine.models_flax.layers.basic import Norm
from jax_engine.models_flax.layers.embedding import EmbeddingSpec
from jax_engine.models_flax.layers.mlp import MlpSpec
from jax_engine.models_flax.names import Names
from jax_engine.models_flax.rope import read_rope, rope_settings
from jax_engine.models_flax.spec import Layer, LayerSpec, ModelSpec
from jax_engine.pallas_kernels.attention.interface import KVCache
from jax_engine.pallas_kernels.matmul.activations import ACTIVATIONS

# A multimodal config leaves out whatever equals these.
DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
NAMES = Names(
    mlp_norm="pre_feedforward_layernorm",
    router="router.proj",
    expert="experts.{}.",
    unused=(
        r"(^|\.)((vision|audio)_tower|multi_modal_projector|embed_(vision|audio)|vision_embedder)\.",
    ),
)


class GemmaLayer(Layer):
    """A decoder layer with a norm before and after each block."""

    def __init__(self, scope: Scope, spec: LayerSpec) -> None:
        super().__init__(scope, spec)
        self.post_attention_norm = Norm(scope, "post_attention_layernorm")
        self.post_mlp_norm = Norm(scope, "post_feedforward_layernorm")

    def __call__(
        self, x: jax.Array, kv_cache: KVCache, context: LayerContext
    ) -> tuple[jax.Array, KVCache]:
        attended, kv_cache = self.attention(self.attention_norm(x), kv_cache, context)
        x += self.post_attention_norm(attended)
        x += self.post_mlp_norm(self.mlp(self.mlp_norm(x), context))
        return x, kv_cache


def gemma2(config: Config) -> ModelSpec:
    config = config.with_defaults(
        vocab_size=256_000,
        max_position_embeddings=8192,
        attn_logit_softcapping=50.0,
        final_logit_softcapping=30.0,
    ).with_defaults(**DEFAULTS)
    attention = read_attention(config, soft_cap=config.optional_number("attn_logit_softcapping"))
    rope = read_rope(rope_settings(config), attention.head_dim, common.max_positions(config))
    layer = LayerSpec(module=GemmaLayer, mixer=attention, mlp=read_mlp(config), rope=rope)
    return read_model(config, common.with_windows(config, layer, lambda number: number % 2 == 0))


def gemma3(config: Config) -> ModelSpec:
    config = config.with_defaults(vocab_size=262_208, **DEFAULTS)
    config.refuse("attn_logit_softcapping")
    period = config.size("sliding_window_pattern", config.size("_sliding_window_pattern", 6))
    kinds = common.layer_types(config, lambda number: (number + 1) % period > 0)
    thetas = {
        FULL: config.number("rope_theta", 1e6),
        SLIDING: config.number("rope_local_base_freq", 1e4),
    }
    attention = read_attention(config, qk_norm=True)
    size = attention.head_dim
    ropes = {k: common.rope_of(config, k, size, rope_theta=thetas[k]) for k in set(kinds)}
    layer = LayerSpec(module=GemmaLayer, mixer=attention, mlp=read_mlp(config))
    layers = [replace(layer, rope=ropes[k], window=common.window_of(config, k)) for k in kinds]
    if config.values.get("use_bidirectional_attention") is True:  # EmbeddingGemma.
        layers = [common.bidirectional(each, each.window and each.window // 2) for each in layers]
    return read_model(config, layers)


def read_attention(config: Config, **differences: Any) -> AttentionSpec:
    usual = {"scale": config.number("query_pre_attn_scalar", 256) ** -0.5}
    return common.read_attention(config, **usual | common.attention_biases(config) | differences)


def read_mlp(config: Config) -> MlpSpec:
    activation = config.choice("hidden_activation", ACTIVATIONS, "gelu_pytorch_tanh")
    return common.read_mlp(config, activation=activation)


def read_model(config: Config, layers: list[LayerSpec], **differences: Any) -> ModelSpec:
    if layers[0].mixer.is_causal and config.values.get("use_bidirectional_attention") != "vision":
        config.refuse("use_bidirectional_attention")
    usual = {
        "names": NAMES,
        "norm": NormSpec("rms_plus_one", config.number("rms_norm_eps", 1e-6)),
        "logit_cap": config.optional_number("final_logit_softcapping"),
        "embedding": EmbeddingSpec(scale=config.size("hidden_size") ** 0.5),
    }
    return common.read_model(config, layers, **usual | differences)
