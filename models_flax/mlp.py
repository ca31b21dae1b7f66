"""The feed-forward blocks: one MLP, or a mixture of them."""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
from flax import nnx

from jax_engine.models_flax.blocks import Linear
from jax_engine.models_flax.parts import Context, Scope
from jax_engine.models_flax.sharding import MESH_AXIS, Axis, all_reduce
from jax_engine.models_flax.spec import ExpertsSpec
from jax_engine.models_flax.weights import Rows

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "gelu": lambda x: 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5)),  # JAX's own uses a slower erfc.
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
    "tanh": jnp.tanh,
}


class Mlp(nnx.Module):
    def __init__(self, scope: Scope, gate_up: tuple[str, ...], down: str, size: int) -> None:
        parts, spec = scope.parts, scope.parts.spec
        # Shares of whole groups spare a quantized product from gathering its inputs.
        layout = scope.layout(down)
        group_size = (layout and layout.group_size) or 1
        inner = Axis.split(size, parts.devices, group_size if group_size < size else 1)
        if scope.owners > 1:
            inner = Axis(size)
        self.activation, self.is_gated = spec.activation, spec.gated_mlp
        outputs = [inner] * (2 if spec.gated_mlp else 1)
        self.gate_up = Linear(scope, gate_up, outputs, parts.hidden, bias=spec.mlp_bias)
        self.down = Linear(scope, [down], [parts.hidden], inner, bias=spec.mlp_bias)

    def __call__(self, x: jax.Array, rows: Rows) -> jax.Array:  # [rows, hidden]
        return self.down(self.inner(x, rows), rows)

    def inner(self, x: jax.Array, rows: Rows) -> jax.Array:
        activate, projected = ACTIVATIONS[self.activation], self.gate_up(x, rows)
        if not self.is_gated:
            return activate(projected)
        gate, up = jnp.split(projected, 2, axis=-1)
        return activate(gate) * up


class Experts(nnx.Module):
    """Tokens are sorted by expert, so only the chosen experts' weights are read."""

    def __init__(self, scope: Scope, spec: ExpertsSpec) -> None:
        self.spec, parts, names = spec, scope.parts, scope.parts.spec.names
        self.router = Linear(scope, [names.router], [Axis(spec.count)], parts.hidden)
        prefixes = tuple(
            prefix + names.expert.format(i) for prefix in scope.prefixes for i in range(spec.count)
        )
        self.owners = parts.devices if parts.whole_experts else 1
        grouped = replace(parts, matmul=parts.matmul.for_experts())
        each = replace(scope, parts=grouped, prefixes=prefixes, owners=self.owners)
        self.mlp = Mlp(each, names.expert_gate_up, names.expert_down, spec.size)

    def route(self, x: jax.Array, context: Context) -> tuple[jax.Array, jax.Array]:
        """The chosen experts' shares and their numbers, each [tokens, chosen]."""
        scores = jax.nn.softmax(self.router(x, context.rows))
        shares, experts = jax.lax.top_k(scores, self.spec.chosen)
        if self.spec.normalizes:
            shares /= shares.sum(axis=-1, keepdims=True)
        return shares, experts

    def __call__(
        self,
        x: jax.Array,  # [tokens, hidden]
        shares: jax.Array,  # [tokens, chosen]
        experts: jax.Array,  # [tokens, chosen]
        context: Context,
    ) -> jax.Array:
        is_live = jnp.arange(len(x))[:, None] < context.layout.num_tokens
        held = self.spec.count // self.owners
        if self.owners > 1:  # Other devices' rows are padding here.
            is_live &= experts % self.owners == jax.lax.axis_index(MESH_AXIS)
        experts = jnp.where(is_live, experts // self.owners, held).ravel()
        counts = (experts[:, None] == jnp.arange(held)[None]).sum(0, dtype=jnp.int32)
        order = jnp.argsort(experts)
        rows = Rows(context.entry * held, counts)
        out = self.mlp.down.own_share(self.mlp.inner(x[order // self.spec.chosen], rows), rows)
        out = out[jnp.argsort(order)].reshape(*shares.shape, -1)
        if self.owners > 1:
            out = jnp.where(is_live[..., None], out, 0)
        return all_reduce((out * shares[..., None]).sum(axis=1), self.mlp.down.reduce_dtype)
