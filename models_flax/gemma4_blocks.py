"""The blocks that only Gemma 4 has."""

import jax
from flax import nnx

from jax_engine.models_flax.blocks import Linear, Norm, TokenTable, unit_rms
from jax_engine.models_flax.mlp import ACTIVATIONS, Experts
from jax_engine.models_flax.parts import Context, Scope
from jax_engine.models_flax.sharding import Axis
from jax_engine.models_flax.spec import ExpertsSpec
from jax_engine.models_flax.weights import Rows, Vector


class ExpertsBesideMlp(nnx.Module):
    """The experts read the residual stream through norms of their own."""

    def __init__(self, scope: Scope, spec: ExpertsSpec) -> None:
        self.eps = scope.parts.spec.norm_eps
        self.experts = Experts(scope, spec)
        self.router_scale = Vector(scope.source("router.scale", scope.parts.hidden))
        self.expert_scales = Vector(scope.source("router.per_expert_scale", Axis(spec.count)))
        self.mlp_out_norm = Norm(scope, "post_feedforward_layernorm_1")
        self.in_norm = Norm(scope, "pre_feedforward_layernorm_2")
        self.out_norm = Norm(scope, "post_feedforward_layernorm_2")

    def __call__(self, x: jax.Array, from_mlp: jax.Array, context: Context) -> jax.Array:
        entry = context.entry
        routed = unit_rms(x, self.eps) * self.router_scale(entry) * x.shape[-1] ** -0.5
        shares, experts = self.experts.route(routed, context)
        shares *= self.expert_scales(entry)[0, experts]
        mixed = self.experts(self.in_norm(x, entry), shares, experts, context)
        return self.mlp_out_norm(from_mlp, entry) + self.out_norm(mixed, entry)


class LayerInputs(nnx.Module):
    """Each layer's own embedding of the tokens, mixed with a projection of the shared one."""

    def __init__(self, scope: Scope) -> None:
        parts, spec = scope.parts, scope.parts.spec
        self.size, width = spec.layer_input_size, spec.num_layers * spec.layer_input_size
        name = f"{spec.names.body}embed_tokens_per_layer"
        self.table = TokenTable(parts, name, spec.vocab_size, width)
        self.projection = Linear(scope, ["per_layer_model_projection"], [Axis(width)], parts.hidden)
        self.norm = Norm(scope, "per_layer_projection_norm", self.size)

    def __call__(
        self,
        tokens: jax.Array,  # [tokens]
        embedded: jax.Array,  # [tokens, hidden]
        rows: Rows,
    ) -> jax.Array:  # [tokens, layers, size]
        shape = (len(tokens), -1, self.size)
        projected = self.projection(embedded, rows).reshape(shape) * embedded.shape[-1] ** -0.5
        own = self.table.embed(tokens).reshape(shape) * self.size**0.5
        return (self.norm(projected, 0) + own) * 0.5**0.5


class LayerInputGate(nnx.Module):
    """What a layer's own embedding adds to the residual stream."""

    def __init__(self, scope: Scope) -> None:
        hidden, inner = scope.parts.hidden, Axis(scope.parts.spec.layer_input_size)
        self.activation = scope.parts.spec.activation
        self.gate = Linear(scope, ["per_layer_input_gate"], [inner], hidden)
        self.projection = Linear(scope, ["per_layer_projection"], [hidden], inner)
        self.norm = Norm(scope, "post_per_layer_input_norm")

    def __call__(self, x: jax.Array, context: Context) -> jax.Array:  # [tokens, hidden]
        assert context.layer_input is not None
        gated = ACTIVATIONS[self.activation](self.gate(x, context.rows)) * context.layer_input
        return self.norm(self.projection(gated, context.rows), context.entry)
