"""Grouped-query attention over the paged KV cache."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from flax import nnx

from jax_engine.errors import ModelError
from jax_engine.kv_cache.layout import PageFormat
from jax_engine.models_flax.context import LayerContext, Scope
from jax_engine.models_flax.layers.base import Mixer, MixerSpec, StepSize
from jax_engine.models_flax.layers.basic import Linear, Norm, unit_rms
from jax_engine.models_flax.params.sharding import Axis, split_heads
from jax_engine.models_flax.params.weights import Vector
from jax_engine.pallas_kernels.attention.interface import (
    MAX_HEAD_DIM,
    AttentionKernel,
    AttentionMetadata,
    KVCache,
    NewTokens,
)


@dataclass(frozen=True, kw_only=True)
class AttentionSpec(MixerSpec):
    """The settings of `Attention`. The window and RoPE are in `LayerSpec`."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float | None = None  # None is head_dim ** -0.5.
    soft_cap: float | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False
    value_norm: bool = False
    values_are_keys: bool = False
    shares_kv: bool = False  # It reads an earlier layer's keys and values, and has none itself.

    def __post_init__(self) -> None:
        if self.num_heads % self.num_kv_heads:
            raise ModelError(
                f"config.json has {self.num_heads} attention heads, "
                f"which is no multiple of its {self.num_kv_heads} KV heads"
            )
        if self.head_dim > MAX_HEAD_DIM:
            raise ModelError(f"head size {self.head_dim} is above the limit of {MAX_HEAD_DIM}")

    def build(self, scope: Scope) -> "Attention":
        return Attention(scope, self)

    def page_format(self, scope: Scope) -> PageFormat:
        arrays = self.kernel(scope).page_formats()
        return PageFormat(self.heads(scope)[1].shard_size, self.head_dim, arrays)

    def temporaries(self, scope: Scope, step: StepSize) -> float:
        heads, kv_heads = (axis.shard_size for axis in self.heads(scope))
        scratch = self.kernel(scope).scratch_rows(step.seqs, kv_heads) / step.tokens
        return (1.5 * step.copies * (heads + 2 * kv_heads) + scratch) * max(self.head_dim, 128)

    @property
    def input_sizes(self) -> tuple[int, ...]:
        return (self.num_heads * self.head_dim,)

    def heads(self, scope: Scope) -> tuple[Axis, Axis]:
        """Of queries, and of keys and values."""
        return split_heads(self.num_heads, self.num_kv_heads, scope.context.tp_size)

    def kernel(self, scope: Scope) -> AttentionKernel:
        return replace(
            scope.context.attention,
            head_dim=self.head_dim,
            scale=self.scale or self.head_dim**-0.5,
            soft_cap=self.soft_cap,
            causal=self.is_causal,
        )


class Attention(Mixer):
    """Projects to queries, keys and values, stores the last two, and attends."""

    def __init__(self, scope: Scope, spec: AttentionSpec) -> None:
        names, (heads, kv_heads) = scope.names, spec.heads(scope)
        self.kernel, self.shares_kv = spec.kernel(scope), spec.shares_kv
        self.heads, self.kv_heads = heads.shard_size, kv_heads.shard_size
        self.value_eps = scope.norm.eps if spec.value_norm else None
        query, key = heads.scaled(spec.head_dim), kv_heads.scaled(spec.head_dim)
        count = 1 if spec.shares_kv else 2 if spec.values_are_keys else 3
        outputs = [query, key, key][:count]
        self.qkv = Linear(scope, names.qkv[:count], outputs, scope.hidden, bias=spec.qkv_bias)
        self.out = Linear(scope, [names.attention_out], [scope.hidden], query, bias=spec.out_bias)

        def norm(letter: str, exists: bool) -> Norm | None:
            name = f"{names.attention}.{letter}_norm"
            return nnx.data(Norm(scope, name, spec.head_dim) if exists else None)

        self.query_norm = norm("q", spec.qk_norm)
        self.key_norm = norm("k", spec.qk_norm and not spec.shares_kv)
        stored = replace(scope, prefixes=scope.kv_prefixes)
        scales = (stored.source(f"{names.attention}.{letter}_scale", kv_heads) for letter in "kv")
        is_fp8 = self.kernel.codes == "fp8"
        self.cache_scales = nnx.data(Vector(*scales, is_optional=True) if is_fp8 else None)

    def prepare(self, metadata: AttentionMetadata) -> AttentionMetadata:
        return self.kernel.prepare(metadata, self.heads, self.kv_heads)

    def __call__(
        self, x: jax.Array, kv_cache: KVCache, context: LayerContext
    ) -> tuple[jax.Array, KVCache]:
        heads = self.qkv(x).reshape(len(x), -1, self.kernel.head_dim)
        queries = _norm_and_rotate(heads[:, : self.heads], self.query_norm, context)
        new: NewTokens | None = None
        if not self.shares_kv:
            keys = heads[:, self.heads : self.heads + self.kv_heads]
            values = heads[:, -self.kv_heads :]
            if self.value_eps is not None:
                values = unit_rms(values, self.value_eps)
            new = _norm_and_rotate(keys, self.key_norm, context), values
        group = self.heads // self.kv_heads
        if self.cache_scales is not None:
            scales = self.cache_scales().reshape(2, 1, -1, 1)
            key_scale, value_scale = jnp.where(scales > 0, scales, 1)
            queries *= jnp.repeat(key_scale, group, axis=1)
            new = new and (new[0] / key_scale, new[1] / value_scale)
        attended, kv_cache = self.kernel(
            queries, new, kv_cache, context.cache_index, context.metadata, context.window
        )
        if self.cache_scales is not None:
            attended *= jnp.repeat(value_scale, group, axis=1)
        return self.out(attended.reshape(len(x), -1)), kv_cache


def _norm_and_rotate(heads: jax.Array, norm: Norm | None, context: LayerContext) -> jax.Array:
    heads = heads if norm is None else norm(heads)  # [tokens, heads, head_dim]
    return heads if context.rotation is None else context.rotation.apply(heads)
