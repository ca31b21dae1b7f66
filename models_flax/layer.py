"""Layers of one shape, all at once: each weight is a stack, and a call names the entry."""

from collections.abc import Sequence

import jax
from flax import nnx

from jax_engine.models_flax.attention import Attention
from jax_engine.models_flax.blocks import Norm
from jax_engine.models_flax.gemma4_blocks import ExpertsBesideMlp, LayerInputGate
from jax_engine.models_flax.mlp import Experts, Mlp
from jax_engine.models_flax.parts import Context, Parts, Scope
from jax_engine.models_flax.sharding import Axis
from jax_engine.models_flax.weights import Vector
from jax_engine.pallas_kernels.attention.interface import Pool


class Layer(nnx.Module):
    def __init__(self, parts: Parts, numbers: Sequence[int]) -> None:
        spec, names = parts.spec, parts.spec.names
        shape = spec.layers[numbers[0]].shape
        prefixes = tuple(map(names.layer_prefix, numbers))
        scope = Scope(parts, prefixes, "transposed" if names.transposed else "plain")

        def optional_norm(name: str | None) -> Norm | None:
            return nnx.data(None if name is None else Norm(scope, name))

        self.norms_after = spec.is_encoder
        self.attention_norm = Norm(scope, names.attention_norm)
        kv_prefixes = tuple(names.layer_prefix(spec.kv_owner(number)) for number in numbers)
        self.attention = Attention(scope, shape, kv_prefixes)
        self.attention_out_norm = optional_norm(names.attention_out_norm)
        self.mlp_norm = Norm(scope, names.mlp_norm)
        self.mlp_out_norm = optional_norm(names.mlp_out_norm)

        self.mlp: Mlp | Experts
        beside = None
        if shape.experts and not shape.mlp_size:
            self.mlp = Experts(scope, shape.experts)
        else:
            self.mlp = Mlp(scope, names.gate_up, names.down, shape.mlp_size)
            beside = ExpertsBesideMlp(scope, shape.experts) if shape.experts else None
        self.beside: ExpertsBesideMlp | None = nnx.data(beside)
        self.input_gate = nnx.data(LayerInputGate(scope) if spec.layer_input_size else None)
        scale = scope.source("layer_scalar", Axis(1))
        self.scale = nnx.data(Vector(scale) if spec.scales_layers else None)

    def __call__(
        self,
        x: jax.Array,  # [tokens, hidden]
        pool: Pool,
        context: Context,
    ) -> tuple[jax.Array, Pool]:
        def normed(norm: Norm | None, values: jax.Array) -> jax.Array:
            return values if norm is None else norm(values, context.entry)

        if self.norms_after:
            assert isinstance(self.mlp, Mlp)
            attended, pool = self.attention(x, pool, context)
            x = normed(self.attention_norm, x + attended)
            return normed(self.mlp_norm, x + self.mlp(x, context.rows)), pool

        attended, pool = self.attention(normed(self.attention_norm, x), pool, context)
        x += normed(self.attention_out_norm, attended)

        inputs = normed(self.mlp_norm, x)
        if isinstance(self.mlp, Experts):
            fed = self.mlp(inputs, *self.mlp.route(inputs, context), context)
        else:
            fed = self.mlp(inputs, context.rows)
        if self.beside is not None:
            fed = self.beside(x, fed, context)
        x += normed(self.mlp_out_norm, fed)

        if self.input_gate is not None:
            x += self.input_gate(x, context)
        return x if self.scale is None else x * self.scale(context.entry), pool
