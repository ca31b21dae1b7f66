"""The blocks that decoders share. Activations are float32 between products."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jax_engine.models_flax.rope import Rotation
from jax_engine.models_flax.sharding import MESH_AXIS, Axes, Axis
from jax_engine.models_flax.spec import ModelSpec
from jax_engine.models_flax.weights import DenseWeight, Source, Vector
from jax_engine.pallas_kernels.attention.interface import NO_WINDOW, AttentionKernel, RaggedLayout
from jax_engine.pallas_kernels.matmul.interface import MatmulKernel

LAYER_PREFIX = "model.layers.{layer}."


@dataclass(frozen=True)
class Parts:
    """What every block is built from."""

    spec: ModelSpec
    axes: Axes
    matmul: MatmulKernel
    attention: AttentionKernel


class Context(NamedTuple):
    """What every block is called with."""

    layer: jax.Array  # []
    layout: RaggedLayout
    rotation: Rotation


class RmsNorm(nnx.Module):
    def __init__(self, parts: Parts, name: str, layers: int) -> None:
        self.eps = parts.spec.norm_eps
        self.scale = Vector((Source(f"{name}.weight", (parts.axes.hidden,)),), layers)

    def __call__(self, x: jax.Array, layer: jax.Array) -> jax.Array:  # [tokens, hidden]
        mean_square = jnp.mean(x * x, axis=-1, keepdims=True)
        return x * jax.lax.rsqrt(mean_square + self.eps) * self.scale(layer)


class Linear(nnx.Module):
    """Projections of one input, named in `outputs`, fused into one product."""

    def __init__(self, parts: Parts, outputs: dict[str, Axis], inputs: Axis, *, bias: bool) -> None:
        def sources(suffix: str, *more_axes: Axis) -> tuple[Source, ...]:
            return tuple(
                Source(f"{LAYER_PREFIX}{name}.{suffix}", (axis, *more_axes))
                for name, axis in outputs.items()
            )

        layers = parts.spec.num_layers
        self.sums_over_devices = len(inputs.shares) > 1
        self.weight = DenseWeight(sources("weight", inputs), layers, parts.matmul)
        self.bias = nnx.data(Vector(sources("bias"), layers) if bias else None)

    def __call__(self, x: jax.Array, context: Context) -> jax.Array:  # [tokens, outputs]
        out = self.weight.matmul(x, context.layer, context.layout.num_tokens)
        if self.sums_over_devices:
            out = jax.lax.psum(out, MESH_AXIS)
        return out if self.bias is None else out + self.bias(context.layer)


class Attention(nnx.Module):
    def __init__(self, parts: Parts) -> None:
        spec, axes = parts.spec, parts.axes
        self.kernel = parts.attention
        self.heads, self.kv_heads = axes.heads.local_size, axes.kv_heads.local_size
        query, key = axes.heads.scaled(spec.head_dim), axes.kv_heads.scaled(spec.head_dim)
        fused = {"self_attn.q_proj": query, "self_attn.k_proj": key, "self_attn.v_proj": key}
        self.qkv = Linear(parts, fused, axes.hidden, bias=spec.attention_bias)
        self.out = Linear(parts, {"self_attn.o_proj": axes.hidden}, query, bias=spec.attention_bias)

    def __call__(
        self,
        x: jax.Array,  # [tokens, hidden]
        pool: jax.Array,
        context: Context,
    ) -> tuple[jax.Array, jax.Array]:
        tokens = x.shape[0]
        heads = self.qkv(x, context).reshape(tokens, self.heads + 2 * self.kv_heads, -1)
        queries, keys, values = jnp.split(heads, [self.heads, self.heads + self.kv_heads], axis=1)
        queries, keys = context.rotation.apply(queries), context.rotation.apply(keys)
        attended, pool = self.kernel(
            queries, keys, values, pool, context.layer, context.layout, jnp.int32(NO_WINDOW)
        )
        return self.out(attended.reshape(tokens, -1), context), pool


class GatedMlp(nnx.Module):
    def __init__(self, parts: Parts) -> None:
        axes, bias = parts.axes, parts.spec.mlp_bias
        fused = {"mlp.gate_proj": axes.mlp, "mlp.up_proj": axes.mlp}
        self.gate_up = Linear(parts, fused, axes.hidden, bias=bias)
        self.down = Linear(parts, {"mlp.down_proj": axes.hidden}, axes.mlp, bias=bias)

    def __call__(self, x: jax.Array, context: Context) -> jax.Array:  # [tokens, hidden]
        gate, up = jnp.split(self.gate_up(x, context), 2, axis=-1)
        return self.down(jax.nn.silu(gate) * up, context)


class TokenTable(nnx.Module):
    """A row for each token: the embedding, the output head, or both."""

    def __init__(self, parts: Parts, name: str) -> None:
        self.vocab_size = parts.spec.vocab_size
        source = Source(f"{name}.weight", (parts.axes.vocab, parts.axes.hidden))
        self.weight = DenseWeight((source,), 1, parts.matmul)

    def embed(self, tokens: jax.Array) -> jax.Array:  # [tokens] -> [tokens, hidden]
        local_size = self.weight.outputs
        rows = self.weight.take_rows(tokens % local_size)
        is_here = tokens // local_size == jax.lax.axis_index(MESH_AXIS)
        return jax.lax.psum(jnp.where(is_here[:, None], rows, 0), MESH_AXIS)

    def logits(self, x: jax.Array, live_rows: jax.Array) -> jax.Array:  # [rows, vocab]
        local = self.weight.matmul(x, jnp.int32(0), live_rows)
        return jax.lax.all_gather(local, MESH_AXIS, axis=1, tiled=True)[:, : self.vocab_size]
