"""What turns hidden states into a model's outputs."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jax_engine.models_flax.context import Scope
from jax_engine.models_flax.layers.basic import Linear, Norm, TokenTable
from jax_engine.models_flax.params.sharding import Axis
from jax_engine.pallas_kernels.matmul.activations import ACTIVATIONS
from jax_engine.pooling_params import POOLING_TYPES


class LMHead(nnx.Module):
    """From hidden states to logits."""

    def __init__(self, table: TokenTable, scale: float, cap: float | None) -> None:
        self.table, self.scale, self.cap = table, scale, cap

    def __call__(self, hidden: jax.Array) -> jax.Array:  # [rows, hidden] -> [rows, vocab]
        logits, cap = self.table.logits(hidden) * self.scale, self.cap
        # The added term is NaN for an infinite logit, which the cap would hide.
        return logits if cap is None else cap * jnp.tanh(logits / cap) + (logits - logits)


class Projection(NamedTuple):
    """One linear layer of a pooling model's head."""

    name: str
    outputs: int
    bias: bool = True
    activation: str | None = None
    norm: str | None = None  # The module of a norm that follows.


class Classifier(NamedTuple):
    """An encoder's classification head: a pooling, a dense layer, and the layer of the labels."""

    dense: Projection
    labels: str = "classifier"
    pooling: str = "CLS"
    is_for_tokens_too: bool = False  # Otherwise a token classifier has no dense layer.


@dataclass(frozen=True, kw_only=True)
class PoolerSpec:
    """A pooling model's head: how hidden states are pooled, projected and activated."""

    task: Literal["embed", "classify"]
    pooling: str  # One of POOLING_TYPES; or ALL or STEP, which keep tokens apart.
    projections: tuple[Projection, ...]
    activation: Literal["normalize", "sigmoid", "softmax"]
    activates: bool  # Unless a request or pooler_config sets use_activation.
    step_tag_id: int | None = None
    label_tokens: tuple[str, ...] = ()  # The head's rows for these stand in for a classifier.
    padding_id: int | None = None  # LAST pooling passes over these at the end of a text.
    dimensions: int | None = None  # How many values an embedding keeps, unless a request says.
    # Texts are prepared as sentence-transformers does it.
    prefix: str = ""
    prompts: tuple[tuple[str, str], ...] = ()  # Other prefixes, by name.
    pools_prompt: bool = True
    lower_case: bool = False

    @property
    def sequence_pooling(self) -> str | None:
        return self.pooling if self.pooling in POOLING_TYPES else None


class PoolerHead(nnx.Module):
    """A pooling model's projections. They are small, and stay in float32."""

    def __init__(self, scope: Scope, spec: PoolerSpec) -> None:
        exact = replace(scope.context.matmul, dtype=jnp.dtype("float32"))
        scope = replace(scope, context=replace(scope.context, matmul=exact))
        width, linears = scope.hidden, []
        for each in spec.projections:
            inputs, width = width, Axis(each.outputs)
            linears.append(Linear(scope, [each.name], [width], inputs, bias=each.bias))
        self.linears = nnx.List(linears)
        self.activations = tuple(each.activation for each in spec.projections)
        norms = (each.norm and Norm(scope, each.norm, each.outputs) for each in spec.projections)
        self.norms = nnx.data(list(norms))

    def __call__(self, x: jax.Array) -> jax.Array:  # [rows, hidden] -> [rows, outputs]
        for linear, activation, norm in zip(
            self.linears, self.activations, self.norms, strict=True
        ):
            x = linear(x) if activation is None else ACTIVATIONS[activation](linear(x))
            x = norm(x) if norm else x
        return x
