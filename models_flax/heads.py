"""What turns hidden states into a model's outputs."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from flax import nnx

from jax_engine.models_flax.blocks import Linear, TokenTable
from jax_engine.models_flax.mlp import ACTIVATIONS
from jax_engine.models_flax.parts import Parts, Scope
from jax_engine.models_flax.sharding import Axis
from jax_engine.models_flax.spec import PoolerSpec
from jax_engine.models_flax.weights import Rows


class OutputHead(nnx.Module):
    def __init__(self, table: TokenTable, cap: float | None) -> None:
        self.table, self.cap = table, cap

    def __call__(
        self,
        hidden: jax.Array,  # [rows, hidden]
        live_rows: jax.Array,  # []
    ) -> jax.Array:  # [rows, vocab]
        logits, cap = self.table.logits(hidden, live_rows), self.cap
        # The added term is NaN for an infinite logit, which the cap would hide.
        return logits if cap is None else cap * jnp.tanh(logits / cap) + (logits - logits)


class PoolerHead(nnx.Module):
    """A pooling model's projections. They are small, and stay in float32."""

    def __init__(self, parts: Parts, spec: PoolerSpec) -> None:
        exact = replace(parts, matmul=replace(parts.matmul, dtype=jnp.dtype("float32")))
        scope, width, linears = Scope(exact, ("",)), parts.hidden, []
        for each in spec.projections:
            inputs, width = width, Axis(each.outputs)
            linears.append(Linear(scope, [each.name], [width], inputs, bias=each.bias))
        self.linears = nnx.List(linears)
        self.activations = tuple(each.activation for each in spec.projections)

    def __call__(
        self,
        hidden: jax.Array,  # [rows, hidden]
        live_rows: jax.Array,  # []
    ) -> jax.Array:  # [rows, outputs]
        for linear, activation in zip(self.linears, self.activations, strict=True):
            hidden = linear(hidden, Rows.of_one(0, live_rows))
            hidden = hidden if activation is None else ACTIVATIONS[activation](hidden)
        return hidden


Head = OutputHead | PoolerHead
