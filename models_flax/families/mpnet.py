"""MPNet: RoBERTa, with a learned bias on attention scores for each distance."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np

from jax_engine.models_flax.config import Config
from jax_engine.models_flax.context import Scope
from jax_engine.models_flax.families.bert import roberta
from jax_engine.models_flax.layers.attention import Attention, AttentionSpec
from jax_engine.models_flax.params.sharding import MODEL_AXIS, Axis
from jax_engine.models_flax.params.weights import Vector
from jax_engine.models_flax.spec import ModelSpec
from jax_engine.pallas_kernels.attention.interface import ScoreBias

_BUCKETS, _EXACT, _REACH = 32, 8, 128


@dataclass(frozen=True, kw_only=True)
class MPNetAttentionSpec(AttentionSpec):
    """The settings of `MPNetAttention`."""

    def build(self, scope: Scope) -> "MPNetAttention":
        return MPNetAttention(scope, self)


class MPNetAttention(Attention):
    """Attention with T5's relative position bias, from one table that all the layers share."""

    def __init__(self, scope: Scope, spec: MPNetAttentionSpec) -> None:
        super().__init__(scope, spec)
        shared = replace(scope, prefixes=(scope.names.body,) * len(scope.prefixes))
        name, shape = "encoder.relative_attention_bias.weight", (_BUCKETS, spec.num_heads)
        self.table = Vector(shared.source(name, Axis(shape[0] * shape[1]), stored=shape))
        self.first_heads = tuple(shard.start for shard in spec.heads(scope)[0].shards)

    def score_bias(self) -> ScoreBias:
        own = jnp.array(self.first_heads)[jax.lax.axis_index(MODEL_AXIS)] + jnp.arange(self.heads)
        return ScoreBias(by_distance=self.table().reshape(_BUCKETS, -1).T[own][:, _buckets()])


def _buckets() -> np.ndarray:  # [2 * _REACH + 1]
    """Half are for later keys. Of each half, 8 are exact, and 8 grow by a square root of 2."""
    offsets = np.arange(-_REACH, _REACH + 1)
    far = _EXACT + np.log2(np.maximum(offsets**2 / _EXACT**2, 1)).astype(int)
    own = np.where(abs(offsets) < _EXACT, abs(offsets), np.minimum(far, _BUCKETS // 2 - 1))
    return own + (offsets > 0) * (_BUCKETS // 2)


def mpnet(config: Config) -> ModelSpec:
    config.choice("relative_attention_num_buckets", [_BUCKETS], _BUCKETS)
    spec = roberta(Config({**config.values, "pad_token_id": 1}))  # As transformers fixes it.
    layer = replace(spec.layers[0], mixer=MPNetAttentionSpec(**vars(spec.layers[0].mixer)))
    names = replace(
        spec.names,
        token_types=None,
        attention_norm="attention.LayerNorm",
        attention="attention.attn",
        qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        attention_out="attention.attn.o",
    )
    embedding = replace(spec.embedding, token_types=0)
    return replace(spec, layers=(layer,) * len(spec.layers), names=names, embedding=embedding)
