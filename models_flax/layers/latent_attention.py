"""Multi-head latent attention (MLA), with its key and value matrices absorbed.

The cache holds one vector for each token: the normed latent, and then the rotary key. Each head's
query is projected into the latent's space, and its output back out of it.
"""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from flax import nnx

from jax_engine.errors import ModelError
from jax_engine.models_flax.context import LayerContext, NormSpec, Scope
from jax_engine.models_flax.layers.attention import PagedAttention, PagedAttentionSpec
from jax_engine.models_flax.layers.base import HeadSize, StepSize
from jax_engine.models_flax.layers.basic import Linear, Norm
from jax_engine.models_flax.params.sharding import Axis
from jax_engine.models_flax.params.weights import bind
from jax_engine.pallas_kernels.attention.interface import KVCache

MAX_LATENT_WIDTH = 1024
# The loader cuts this module into a dense matrix for each head's keys and for its values.
KV_UP = "self_attn.kv_b_proj"
HEAD_KEYS, HEAD_VALUES = KV_UP + ".keys.{}", KV_UP + ".values.{}"


@dataclass(frozen=True, kw_only=True)
class LatentAttentionSpec(PagedAttentionSpec):
    """The settings of `LatentAttention`."""

    num_heads: int
    query_rank: int | None
    latent_dim: int
    nope_dim: int  # A head's query and key features that are not rotated.
    rope_dim: int
    value_dim: int
    scale: float
    rope_interleave: bool = True
    bias: bool = False

    def __post_init__(self) -> None:
        if (width := self.head_size.head_dim) > MAX_LATENT_WIDTH:
            raise ModelError(
                f"kv_lora_rank and qk_rope_head_dim add up to {width}, above the limit of "
                f"{MAX_LATENT_WIDTH}"
            )

    def build(self, scope: Scope) -> "LatentAttention":
        return LatentAttention(scope, self)

    @property
    def head_size(self) -> HeadSize:
        return HeadSize(self.latent_dim + self.rope_dim, self.latent_dim)

    def heads(self, scope: Scope) -> tuple[Axis, Axis]:
        return Axis.split(self.num_heads, scope.context.tp_size), Axis(1)

    def temporaries(self, scope: Scope, step: StepSize) -> float:
        scratch = self.kernel(scope).scratch_rows(step.seqs, 1) / step.tokens
        rows = 1.5 * step.copies * self.heads(scope)[0].shard_size + scratch
        return rows * max(self.head_size.head_dim, 128)

    @property
    def input_sizes(self) -> tuple[int, ...]:
        return (self.num_heads * self.value_dim, *filter(None, [self.query_rank]))


class LatentAttention(PagedAttention):
    """Attention with one KV head, whose values are a part of its keys."""

    def __init__(self, scope: Scope, spec: LatentAttentionSpec) -> None:
        super().__init__(scope, spec, scale=spec.scale)
        self.spec, heads = spec, spec.heads(scope)[0]
        queries, latent = heads.scaled(spec.nope_dim + spec.rope_dim), Axis(spec.latent_dim)
        inner = replace(scope, norm=NormSpec("rms", 1e-6))  # Whatever rms_norm_eps says.

        def linear(name: str, outputs: Axis, inputs: Axis, bias: bool = False) -> Linear:
            return Linear(scope, [f"self_attn.{name}"], [outputs], inputs, bias=bias)

        rank = scope.hidden if spec.query_rank is None else Axis(spec.query_rank)
        has_rank = spec.query_rank is not None
        self.query_down = nnx.data(
            linear("q_a_proj", rank, scope.hidden, spec.bias) if has_rank else None
        )
        self.query_norm = nnx.data(
            Norm(inner, "self_attn.q_a_layernorm", rank.size) if has_rank else None
        )
        self.query = linear("q_b_proj" if has_rank else "q_proj", queries, rank)
        self.kv_down = linear(
            "kv_a_proj_with_mqa", Axis(self.kernel.head_dim), scope.hidden, spec.bias
        )
        self.kv_norm = Norm(inner, "self_attn.kv_a_layernorm", latent.size)
        self.absorb = HeadMatrices(scope, HEAD_KEYS, heads, latent, Axis(spec.nope_dim))
        self.expand = HeadMatrices(scope, HEAD_VALUES, heads, Axis(spec.value_dim), latent)
        self.out = linear("o_proj", scope.hidden, heads.scaled(spec.value_dim), spec.bias)

    def __call__(
        self, x: jax.Array, kv_cache: KVCache, context: LayerContext
    ) -> tuple[jax.Array, KVCache]:
        compressed = x
        if self.query_down is not None and self.query_norm is not None:
            compressed = self.query_norm(self.query_down(x))
        queries = self.query(compressed).reshape(len(x), self.heads, -1)
        plain, rotary = jnp.split(queries, [self.spec.nope_dim], axis=-1)
        queries = jnp.concatenate([self.absorb(plain, context), self._rotate(rotary, context)], -1)
        latent, rotary = jnp.split(self.kv_down(x)[:, None], [self.spec.latent_dim], axis=-1)
        keys = jnp.concatenate([self.kv_norm(latent), self._rotate(rotary, context)], axis=-1)
        attended, kv_cache = self.kernel(
            queries, (keys,), kv_cache, context.cache_index, context.metadata, context.window
        )
        return self.out(self.expand(attended, context).reshape(len(x), -1)), kv_cache

    def _rotate(
        self, x: jax.Array, context: LayerContext
    ) -> jax.Array:  # [tokens, heads, rope_dim]
        assert context.rotation is not None
        if self.spec.rope_interleave:  # Queries and keys are reordered alike, so no score changes.
            x = x.reshape(*x.shape[:2], -1, 2).swapaxes(2, 3).reshape(x.shape)
        return context.rotation.apply(x)


class HeadMatrices(nnx.Module):
    """A matrix for each head. They are stacked as experts are, and share a grouped matmul."""

    def __init__(self, scope: Scope, name: str, heads: Axis, outputs: Axis, inputs: Axis) -> None:
        # Padding repeats a head, whose output meets zeros in the next projection.
        numbers = [
            min(shard.start + index, heads.size - 1)
            for index in range(heads.shard_size)
            for shard in heads.shards
        ]
        stacked = scope.for_experts([name.format(number) for number in numbers], len(heads.shards))
        self.linear = Linear(stacked, [""], [outputs], inputs)

    def __call__(self, x: jax.Array, context: LayerContext) -> jax.Array:  # [tokens, heads, size]
        tokens, heads, _ = x.shape
        linear = bind(self.linear, context.layer_index * heads, jnp.full(heads, tokens, jnp.int32))
        out = linear(x.swapaxes(0, 1).reshape(heads * tokens, -1))
        return out.reshape(heads, tokens, -1).swapaxes(0, 1)
