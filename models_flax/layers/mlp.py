"""The feed-forward blocks: one MLP, or a mixture of experts."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from flax import nnx

from jax_engine.errors import ModelError
from jax_engine.models_flax.context import LayerContext, Scope
from jax_engine.models_flax.layers.base import BlockSpec, StepSize
from jax_engine.models_flax.layers.basic import Linear
from jax_engine.models_flax.params.sharding import MODEL_AXIS, Axis, all_reduce
from jax_engine.models_flax.params.weights import bind
from jax_engine.pallas_kernels.numerics import ceil_div

MAX_EXPERTS = 1024
ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "gelu": lambda x: 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5)),  # JAX's own uses a slower erfc.
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
    "tanh": jnp.tanh,
}


@dataclass(frozen=True, kw_only=True)
class MlpSpec(BlockSpec):
    """The settings of `Mlp`."""

    size: int
    activation: str
    is_gated: bool = True
    bias: bool = False

    def build(self, scope: Scope) -> "Mlp":
        return Mlp(scope, self, scope.names.gate_up, scope.names.down)

    def temporaries(self, scope: Scope, step: StepSize) -> float:
        return step.copies * ceil_div(self.size, scope.context.tp_size)

    @property
    def input_sizes(self) -> tuple[int, ...]:
        return (self.size,)


class Mlp(nnx.Module):
    """`down(activation(gate(x)) * up(x))`, or the same without a gate."""

    def __init__(self, scope: Scope, spec: MlpSpec, gate_up: tuple[str, ...], down: str) -> None:
        # Shards of whole groups spare a quantized matmul from gathering its inputs.
        self.spec, size, layout = spec, spec.size, scope.layout(down)
        group_size = (layout and layout.group_size) or 1
        inner = Axis.split(size, scope.context.tp_size, group_size if group_size < size else 1)
        if scope.ep_size > 1:
            inner = Axis(size)
        outputs = [inner] * (2 if spec.is_gated else 1)
        self.gate_up = Linear(scope, gate_up, outputs, scope.hidden, bias=spec.bias)
        self.down = Linear(scope, [down], [scope.hidden], inner, bias=spec.bias)

    def __call__(self, x: jax.Array, context: LayerContext) -> jax.Array:  # [tokens, hidden]
        return self.down(self.inner(x))

    def inner(self, x: jax.Array) -> jax.Array:  # [rows, hidden] -> [rows, size]
        activate, projected = ACTIVATIONS[self.spec.activation], self.gate_up(x)
        if not self.spec.is_gated:
            return activate(projected)
        gate, up = jnp.split(projected, 2, axis=-1)
        return activate(gate) * up


@dataclass(frozen=True, kw_only=True)
class MoeSpec(BlockSpec):
    """The settings of `Moe`."""

    expert: MlpSpec
    num_experts: int
    top_k: int
    renormalizes: bool = True  # Whether the chosen experts' weights are scaled to sum to 1.

    def __post_init__(self) -> None:
        if self.num_experts > MAX_EXPERTS:
            raise ModelError(f"{self.num_experts} experts are above the limit of {MAX_EXPERTS}")
        if self.top_k > self.num_experts:
            raise ModelError(f"config.json chooses {self.top_k} of {self.num_experts} experts")

    def build(self, scope: Scope) -> "Moe":
        return Moe(scope, self)

    def temporaries(self, scope: Scope, step: StepSize) -> float:
        shards = 1 if scope.context.expert_parallel else scope.context.tp_size
        inner = step.copies * ceil_div(self.expert.size, shards)
        return self.top_k * (inner + 2 * scope.hidden.size)

    @property
    def input_sizes(self) -> tuple[int, ...]:
        return self.expert.input_sizes


class Moe(nnx.Module):
    """A mixture of experts. Tokens are sorted by expert, so only the chosen ones are read."""

    def __init__(self, scope: Scope, spec: MoeSpec) -> None:
        self.spec, context, names = spec, scope.context, scope.names
        self.router = Linear(scope, [names.router], [Axis(spec.num_experts)], scope.hidden)
        self.ep_size = context.tp_size if context.expert_parallel else 1
        experts = [names.expert.format(number) for number in range(spec.num_experts)]
        stacked = replace(
            scope,
            context=replace(context, matmul=context.matmul.for_experts()),
            prefixes=tuple(layer + expert for layer in scope.prefixes for expert in experts),
            ep_size=self.ep_size,
        )
        self.experts = Mlp(stacked, spec.expert, names.expert_gate_up, names.expert_down)

    def __call__(self, x: jax.Array, context: LayerContext) -> jax.Array:  # [tokens, hidden]
        return self.combine(x, *self.route(x), context)

    def route(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """From [tokens, hidden] to the chosen experts' weights and ids, each [tokens, top_k]."""
        weights, chosen = jax.lax.top_k(jax.nn.softmax(self.router(x)), self.spec.top_k)
        if self.spec.renormalizes:
            weights /= weights.sum(axis=-1, keepdims=True)
        return weights, chosen

    def combine(
        self,
        x: jax.Array,  # [tokens, hidden]
        weights: jax.Array,  # [tokens, top_k]
        chosen: jax.Array,  # [tokens, top_k]
        context: LayerContext,
    ) -> jax.Array:
        is_live = jnp.arange(len(x))[:, None] < context.metadata.num_tokens
        local_experts = self.spec.num_experts // self.ep_size
        if self.ep_size > 1:  # Other devices' rows are padding here.
            is_live &= chosen % self.ep_size == jax.lax.axis_index(MODEL_AXIS)
        chosen = jnp.where(is_live, chosen // self.ep_size, local_experts).ravel()
        counts = (chosen[:, None] == jnp.arange(local_experts)[None]).sum(0, dtype=jnp.int32)
        order = jnp.argsort(chosen)
        experts = bind(self.experts, context.layer_index * local_experts, counts)
        out = experts.down.partial_sum(experts.inner(x[order // self.spec.top_k]))
        out = out[jnp.argsort(order)].reshape(*weights.shape, -1)
        if self.ep_size > 1:
            out = jnp.where(is_live[..., None], out, 0)
        return all_reduce((out * weights[..., None]).sum(axis=1), experts.down.reduce_dtype)
