"""Mistral, Ministral and Mixtral, and the text models of Mistral Small 3 and Ministral 3."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp

from jax_engine.models_flax.config import Config
from jax_engine.models_flax.context import LayerContext, Scope
from jax_engine.models_flax.families import common
from jax_engine.models_flax.families.llama import llama_layer
from jax_engine.models_flax.layers.attention import Attention, AttentionSpec
from jax_engine.models_flax.layers.moe import MoeSpec
from jax_engine.models_flax.names import Names
from jax_engine.models_flax.rope import rope_settings
from jax_engine.models_flax.spec import ModelSpec

_DEFAULTS = {"num_key_value_heads": 8, "max_position_embeddings": 131_072}
_MINISTRAL3_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16_384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


@dataclass(frozen=True, kw_only=True)
class Ministral3AttentionSpec(AttentionSpec):
    """The settings of `Ministral3Attention`."""

    beta: float
    original_length: int

    def build(self, scope: Scope) -> "Ministral3Attention":
        return Ministral3Attention(scope, self)


class Ministral3Attention(Attention):
    """As in Llama 4, queries grow with each multiple of the original context."""

    spec: Ministral3AttentionSpec

    def finish_queries(self, queries: jax.Array, context: LayerContext) -> jax.Array:
        multiples = context.metadata.positions[:, None, None] // self.spec.original_length
        growth = 1 + self.spec.beta * jnp.log1p(multiples.astype(jnp.float32))
        return super().finish_queries(queries, context) * growth


def mistral(config: Config) -> ModelSpec:
    config = config.with_defaults(sliding_window=4096, **_DEFAULTS)
    layers = common.with_windows(config, llama_layer(config), lambda _: True)
    return common.read_model(config, layers)


def ministral3(config: Config) -> ModelSpec:
    config = config.with_defaults(head_dim=128, max_position_embeddings=262_144, rms_norm_eps=1e-5)
    config = config.with_defaults(rope_parameters=_MINISTRAL3_ROPE, **_DEFAULTS)
    layer, rope = llama_layer(config), Config(rope_settings(config))
    attention = Ministral3AttentionSpec(
        **vars(layer.mixer),
        beta=rope.optional_number("llama_4_scaling_beta") or 0,
        original_length=rope.size("original_max_position_embeddings", common.max_positions(config)),
    )
    layer = replace(layer, mixer=attention, window=common.window_of(config, common.SLIDING))
    return common.read_model(config, [layer] * config.size("num_hidden_layers"))


def mistral3(config: Config) -> ModelSpec:
    readers = {"mistral": mistral, "ministral": mistral, "ministral3": ministral3}
    kind = Config(config.section("text_config")).choice("model_type", readers, "mistral")
    spec = readers[kind](config.with_defaults(tie_word_embeddings=True))
    return replace(spec, names=Names(unused=(r"(^|\.)(vision_tower|multi_modal_projector)\.",)))


def mixtral(config: Config) -> ModelSpec:
    config = config.with_defaults(rope_theta=1e6, rms_norm_eps=1e-5, **_DEFAULTS)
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
