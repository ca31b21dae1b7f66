"""OLMo 2 and 3."""

from dataclasses import dataclass, replace

import jax
from flax import nnx

from jax_engine.models_flax.config import Config
from jax_engine.models_flax.context import LayerContext, Scope
from jax_engine.models_flax.families import common
from jax_engine.models_flax.layers.attention import Attention, AttentionSpec
from jax_engine.models_flax.names import Names
from jax_engine.models_flax.params.sharding import Axis
from jax_engine.models_flax.params.weights import Vector
from jax_engine.models_flax.rope import read_rope, rope_settings
from jax_engine.models_flax.spec import Layer, LayerSpec, ModelSpec
from jax_engine.pallas_kernels.attention.interface import KVCache

_NAMES = Names(attention_norm="post_attention_layernorm", mlp_norm="post_feedforward_layernorm")


class OlmoLayer(Layer):
    """A decoder layer whose norms follow its blocks."""

    def __call__(
        self, x: jax.Array, kv_cache: KVCache, context: LayerContext
    ) -> tuple[jax.Array, KVCache]:
        attended, kv_cache = self.attention(x, kv_cache, context)
        x += self.attention_norm(attended)
        x += self.mlp_norm(self.mlp(x, context))
        return x, kv_cache


@dataclass(frozen=True, kw_only=True)
class OlmoAttentionSpec(AttentionSpec):
    """The settings of `OlmoAttention`."""

    def build(self, scope: Scope) -> "OlmoAttention":
        return OlmoAttention(scope, self)


class OlmoAttention(Attention):
    """Attention that normalizes all its query heads together, and all its key heads."""

    def make_norm(self, scope: Scope, name: str, axis: Axis) -> "NormOverHeads":
        return NormOverHeads(scope, name, axis)


class NormOverHeads(nnx.Module):
    """RMSNorm over the heads of all the devices."""

    def __init__(self, scope: Scope, name: str, axis: Axis) -> None:
        self.scale, self.eps = Vector(scope.source(f"{name}.weight", axis)), scope.norm.eps
        self.count = sum(map(len, axis.shards))  # KV heads that are replicated all count again.
        self.all_reduce = replace(scope.context.all_reduce, dtype="float32")

    def __call__(self, x: jax.Array) -> jax.Array:  # [tokens, heads, head_dim]
        squares = self.all_reduce((x * x).sum(axis=(1, 2), keepdims=True))
        return (
            x
            * jax.lax.rsqrt(squares / self.count + self.eps)
            * self.scale().reshape(1, *x.shape[1:])
        )


def olmo2(config: Config) -> ModelSpec:
    layer = _layer(config)
    size, longest = layer.mixer.head_size.head_dim, common.max_positions(config)
    layer = replace(layer, rope=read_rope(rope_settings(config), size, longest))
    return _model(config, [layer] * config.size("num_hidden_layers"))


def olmo3(config: Config) -> ModelSpec:
    config, layer = config.with_defaults(sliding_window=4096), _layer(config)
    kinds = common.layer_types(config, lambda number: (number + 1) % 4 > 0)
    # As in transformers, an old file's rope_theta is only that of full attention.
    thetas = {common.FULL: config.number("rope_theta", 5e5), common.SLIDING: 5e5}
    size = layer.mixer.head_size.head_dim
    ropes = {k: common.rope_of(config, k, size, rope_theta=thetas[k]) for k in set(kinds)}
    layers = [replace(layer, rope=ropes[k], window=common.window_of(config, k)) for k in kinds]
    return _model(config, layers)


def _layer(config: Config) -> LayerSpec:
    usual = common.read_attention(config, qk_norm=True, **common.attention_biases(config))
    attention = OlmoAttentionSpec(**vars(usual))
    return LayerSpec(module=OlmoLayer, mixer=attention, mlp=common.read_mlp(config))


def _model(config: Config, layers: list[LayerSpec]) -> ModelSpec:
    return common.read_model(config.with_defaults(rms_norm_eps=1e-5), layers, names=_NAMES)
