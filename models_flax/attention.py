"""The attention block."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from flax import nnx

from jax_engine.models_flax.blocks import Linear, Norm, unit_rms
from jax_engine.models_flax.parts import Context, Scope
from jax_engine.models_flax.spec import LayerShape
from jax_engine.models_flax.weights import Vector
from jax_engine.pallas_kernels.attention.interface import NewTokens, Pool, RaggedLayout


class Attention(nnx.Module):
    def __init__(self, scope: Scope, shape: LayerShape, kv_prefixes: tuple[str, ...]) -> None:
        """`kv_prefixes` names the layer that stores each entry's keys and values."""
        parts, spec, names = scope.parts, scope.parts.spec, scope.parts.spec.names
        heads, kv_heads = parts.heads(shape)
        self.kernel = parts.attention_for(shape)
        self.heads, self.kv_heads = heads.local_size, kv_heads.local_size
        self.borrows_kv = shape.borrows_kv
        self.value_eps = spec.norm_eps if spec.value_norm else None

        query, key = heads.scaled(shape.head_dim), kv_heads.scaled(shape.head_dim)
        count = 1 if shape.borrows_kv else 2 if shape.values_are_keys else 3
        outputs = [query, key, key][:count]
        self.qkv = Linear(scope, names.qkv[:count], outputs, parts.hidden, bias=spec.qkv_bias)
        self.out = Linear(
            scope, [names.attention_out], [parts.hidden], query, bias=spec.attention_out_bias
        )

        def norm(letter: str, exists: bool) -> Norm | None:
            name = f"{names.attention}.{letter}_norm"
            return nnx.data(Norm(scope, name, shape.head_dim) if exists else None)

        self.query_norm = norm("q", spec.qk_norm)
        self.key_norm = norm("k", spec.qk_norm and not shape.borrows_kv)

        stored = replace(scope, prefixes=kv_prefixes)
        scales = (stored.source(f"{names.attention}.{letter}_scale", kv_heads) for letter in "kv")
        is_fp8 = self.kernel.codes == "fp8"
        self.cache_scales = nnx.data(Vector(*scales, is_optional=True) if is_fp8 else None)

    def prepare(self, layout: RaggedLayout) -> RaggedLayout:
        return self.kernel.prepare(layout, self.heads, self.kv_heads)

    def __call__(
        self,
        x: jax.Array,  # [tokens, hidden]
        pool: Pool,
        context: Context,
    ) -> tuple[jax.Array, Pool]:
        heads = self.qkv(x, context.rows).reshape(len(x), -1, self.kernel.head_dim)
        queries = _prepare(heads[:, : self.heads], self.query_norm, context)
        new: NewTokens | None = None
        if not self.borrows_kv:
            keys = heads[:, self.heads : self.heads + self.kv_heads]
            values = heads[:, -self.kv_heads :]
            if self.value_eps is not None:
                values = unit_rms(values, self.value_eps)
            new = _prepare(keys, self.key_norm, context), values

        group = self.heads // self.kv_heads
        if self.cache_scales is not None:
            scales = self.cache_scales(context.entry).reshape(2, 1, -1, 1)
            key_scale, value_scale = jnp.where(scales > 0, scales, 1)
            queries *= jnp.repeat(key_scale, group, axis=1)
            new = new and (new[0] / key_scale, new[1] / value_scale)
        attended, pool = self.kernel(
            queries, new, pool, context.pool_layer, context.layout, context.window
        )
        if self.cache_scales is not None:
            attended *= jnp.repeat(value_scale, group, axis=1)
        return self.out(attended.reshape(len(x), -1), context.rows), pool


def _prepare(heads: jax.Array, norm: Norm | None, context: Context) -> jax.Array:
    if norm is not None:
        heads = norm(heads, context.entry)
    return heads if context.rotation is None else context.rotation.apply(heads)
