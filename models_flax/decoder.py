"""The decoder. It is built with a `Recipe` in place of each array, and the loader fills them in."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_engine.models_flax.blocks import (
    LAYER_PREFIX,
    Attention,
    Context,
    GatedMlp,
    Parts,
    RmsNorm,
    TokenTable,
)
from jax_engine.pallas_kernels.attention.interface import RaggedLayout


class Layers(nnx.Module):
    """All the layers at once: each weight is a stack, and a call names the layer."""

    def __init__(self, parts: Parts) -> None:
        count = parts.spec.num_layers
        self.attention_norm = RmsNorm(parts, f"{LAYER_PREFIX}input_layernorm", count)
        self.attention = Attention(parts)
        self.mlp_norm = RmsNorm(parts, f"{LAYER_PREFIX}post_attention_layernorm", count)
        self.mlp = GatedMlp(parts)

    def __call__(
        self,
        x: jax.Array,  # [tokens, hidden]
        pool: jax.Array,
        context: Context,
    ) -> tuple[jax.Array, jax.Array]:
        attended, pool = self.attention(self.attention_norm(x, context.layer), pool, context)
        x = x + attended
        return x + self.mlp(self.mlp_norm(x, context.layer), context), pool


class Activations(NamedTuple):
    hidden: jax.Array  # [tokens, hidden]
    pool: jax.Array
    # [tokens]: how many of the layers' inputs and the last layer's output were finite, if traced.
    finite_stages: jax.Array


class Decoder(nnx.Module):
    def __init__(self, parts: Parts) -> None:
        self.spec = parts.spec
        self.embedding = TokenTable(parts, "model.embed_tokens")
        self.layers = Layers(parts)
        self.norm = RmsNorm(parts, "model.norm", 1)
        self.head = nnx.data(None if parts.spec.tied_head else TokenTable(parts, "lm_head"))

    def __call__(
        self,
        tokens: jax.Array,  # [tokens]
        pool: jax.Array,  # [layers, pages, kv_heads, *page_format]
        layout: RaggedLayout,
        *,
        trace_nans: bool,
    ) -> Activations:
        rotation = self.spec.rope.at(layout.positions)

        def count(stages: jax.Array, x: jax.Array) -> jax.Array:
            # The residual stream keeps a NaN or an infinity, so the count stops at the first.
            return stages + jnp.isfinite(x).all(axis=-1) if trace_nans else stages

        def run_layer(layer: jax.Array, before: Activations) -> Activations:
            x, pool = self.layers(before.hidden, before.pool, Context(layer, layout, rotation))
            return Activations(x, pool, count(before.finite_stages, x))

        x = self.embedding.embed(tokens)
        first = Activations(x, pool, count(jnp.zeros_like(tokens), x))
        last = jax.lax.fori_loop(np.int32(0), np.int32(self.spec.num_layers), run_layer, first)
        return last._replace(hidden=self.norm(last.hidden, jnp.int32(0)))

    def logits(
        self,
        hidden: jax.Array,  # [rows, hidden]
        live_rows: jax.Array,  # []
    ) -> jax.Array:  # [rows, vocab]
        table = self.embedding if self.head is None else self.head
        return table.logits(hidden, live_rows)
