"""Gemma 4's forward pass, and the blocks that only it has."""

from dataclasses import dataclass

import jax
from flax import nnx

from jax_engine.models_flax.context import LayerContext, Scope
from jax_engine.models_flax.families.gemma import GemmaLayer
from jax_engine.models_flax.layers.base import BlockSpec, StepSize
from jax_engine.models_flax.layers.basic import Linear, Norm, TokenTable, unit_rms
from jax_engine.models_flax.layers.mlp import ACTIVATIONS, MoeSpec
from jax_engine.models_flax.params.sharding import Axis
from jax_engine.models_flax.params.weights import Vector
from jax_engine.models_flax.spec import LayerSpec
from jax_engine.pallas_kernels.attention.interface import KVCache


@dataclass(frozen=True, kw_only=True)
class Gemma4LayerSpec(LayerSpec):
    """A layer that may also have experts beside its MLP, and an embedding of its own."""

    experts: MoeSpec | None
    input_size: int


class Gemma4Layer(GemmaLayer):
    """Gemma's layer, with those two additions and a scale on its output."""

    def __init__(self, scope: Scope, spec: Gemma4LayerSpec) -> None:
        super().__init__(scope, spec)
        self.experts = nnx.data(ExpertsBesideMlp(scope, spec.experts) if spec.experts else None)
        gate = (
            LayerInputGate(scope, spec.input_size, self.mlp.spec.activation)
            if spec.input_size
            else None
        )
        self.input_gate = nnx.data(gate)
        self.scale = Vector(scope.source("layer_scalar", Axis(1)))

    def __call__(
        self, x: jax.Array, kv_cache: KVCache, context: LayerContext
    ) -> tuple[jax.Array, KVCache]:
        attended, kv_cache = self.attention(self.attention_norm(x), kv_cache, context)
        x += self.post_attention_norm(attended)
        fed = self.mlp(self.mlp_norm(x), context)
        x += self.post_mlp_norm(fed if self.experts is None else self.experts(x, fed, context))
        if self.input_gate is not None:
            x += self.input_gate(x, context)
        return x * self.scale(), kv_cache


class ExpertsBesideMlp(nnx.Module):
    """The experts read the residual stream through norms of their own."""

    def __init__(self, scope: Scope, spec: MoeSpec) -> None:
        self.moe, self.eps = spec.build(scope), scope.norm.eps
        self.router_scale = Vector(scope.source("router.scale", scope.hidden))
        self.expert_scales = Vector(scope.source("router.per_expert_scale", Axis(spec.num_experts)))
        self.mlp_out_norm = Norm(scope, "post_feedforward_layernorm_1")
        self.in_norm = Norm(scope, "pre_feedforward_layernorm_2")
        self.out_norm = Norm(scope, "post_feedforward_layernorm_2")

    def __call__(self, x: jax.Array, from_mlp: jax.Array, context: LayerContext) -> jax.Array:
        routed = unit_rms(x, self.eps) * self.router_scale() * x.shape[-1] ** -0.5
        weights, chosen = self.moe.route(routed)
        weights *= self.expert_scales()[0, chosen]
        mixed = self.moe.combine(self.in_norm(x), weights, chosen, context)
        return self.mlp_out_norm(from_mlp) + self.out_norm(mixed)


@dataclass(frozen=True, kw_only=True)
class LayerInputsSpec(BlockSpec):
    """The settings of `LayerInputs`."""

    size: int
    num_layers: int
    vocab_size: int

    def build(self, scope: Scope) -> "LayerInputs":
        return LayerInputs(scope, self)

    def temporaries(self, scope: Scope, step: StepSize) -> float:
        return 3 * self.num_layers * self.size

    @property
    def input_sizes(self) -> tuple[int, ...]:
        return (self.size,)


class LayerInputs(nnx.Module):
    """Each layer's own embedding of the tokens, mixed with a projection of the shared one."""

    def __init__(self, scope: Scope, spec: LayerInputsSpec) -> None:
        self.size, width = spec.size, spec.num_layers * spec.size
        self.table = TokenTable(scope, "embed_tokens_per_layer", spec.vocab_size, width)
        self.projection = Linear(scope, ["per_layer_model_projection"], [Axis(width)], scope.hidden)
        self.norm = Norm(scope, "per_layer_projection_norm", self.size)

    def __call__(
        self,
        tokens: jax.Array,  # [tokens]
        embedded: jax.Array,  # [tokens, hidden]
    ) -> jax.Array:  # [tokens, layers, size]
        shape = (len(tokens), -1, self.size)
        projected = self.projection(embedded).reshape(shape) * embedded.shape[-1] ** -0.5
        own = self.table.embed(tokens).reshape(shape) * self.size**0.5
        return (self.norm(projected) + own) * 0.5**0.5


class LayerInputGate(nnx.Module):
    """What a layer's own embedding adds to the residual stream."""

    def __init__(self, scope: Scope, size: int, activation: str) -> None:
        self.activation = activation
        self.gate = Linear(scope, ["per_layer_input_gate"], [Axis(size)], scope.hidden)
        self.projection = Linear(scope, ["per_layer_projection"], [scope.hidden], Axis(size))
        self.norm = Norm(scope, "post_per_layer_input_norm")

    def __call__(self, x: jax.Array, context: LayerContext) -> jax.Array:  # [tokens, hidden]
        assert context.layer_input is not None
        gated = ACTIVATIONS[self.activation](self.gate(x)) * context.layer_input
        return self.norm(self.projection(gated))
