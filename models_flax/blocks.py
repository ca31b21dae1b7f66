"""Norms, projections and token tables. Activations are float32 between products."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
from flax import nnx

from jax_engine.errors import ModelError
from jax_engine.models_flax.parts import Parts, Scope
from jax_engine.models_flax.sharding import MESH_AXIS, Axis, all_gather, all_reduce, end_to_end
from jax_engine.models_flax.weights import Rows, Vector, Weight


def unit_rms(x: jax.Array, eps: float) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps)


class Norm(nnx.Module):
    """Over the last axis."""

    def __init__(self, scope: Scope, name: str, size: int | None = None) -> None:
        spec = scope.parts.spec
        axis = Axis(size or spec.hidden_size)
        self.kind, self.eps = spec.norm, spec.norm_eps
        self.scale = Vector(scope.source(f"{name}.weight", axis))
        has_bias = self.kind == "layer"
        self.bias = nnx.data(Vector(scope.source(f"{name}.bias", axis)) if has_bias else None)

    def __call__(self, x: jax.Array, entry: jax.Array | int) -> jax.Array:
        shape = (1,) * (x.ndim - 1) + (-1,)
        scale = self.scale(entry).reshape(shape)
        if self.bias is None:
            return unit_rms(x, self.eps) * (1 + scale if self.kind == "rms_plus_one" else scale)
        centered = x - x.mean(axis=-1, keepdims=True)
        return unit_rms(centered, self.eps) * scale + self.bias(entry).reshape(shape)


class Linear(nnx.Module):
    """Projections of one input, fused into as few products as their layouts allow.

    There is a name for each axis of `outputs`, or one for a module that holds them end to end.
    """

    def __init__(
        self,
        scope: Scope,
        names: Sequence[str],
        outputs: Sequence[Axis],
        inputs: Axis,
        *,
        bias: bool = False,
    ) -> None:
        if len(names) < len(outputs):
            names, outputs = [*names] * len(outputs), end_to_end(outputs)
        pairs = list(zip(names, outputs, strict=True))
        layouts = {name: scope.layout(name) for name in names}

        def fusion_key(pair: tuple[str, Axis]) -> object:
            layout = layouts[pair[0]]  # Each module sorts its inputs in its own way.
            return pair[0] if layout and layout.sorted_inputs else layout

        weights = []
        for _, fused in itertools.groupby(pairs, fusion_key):
            members = list(fused)
            sources = tuple(scope.source(name, axis, inputs) for name, axis in members)
            kernel = replace(scope.parts.matmul, quantization=layouts[members[0][0]])
            weights.append(Weight(sources, kernel))
        self.weights = nnx.List(weights)
        biases = (scope.source(f"{name}.bias", axis) for name, axis in pairs)
        self.bias = nnx.data(Vector(*biases) if bias else None)
        self.sums_over_devices = len(inputs.shares) > 1
        self.reduce_dtype = scope.parts.reduce_dtype

    def __call__(self, x: jax.Array, rows: Rows) -> jax.Array:  # [rows, outputs]
        out = self.own_share(x, rows)
        if self.sums_over_devices:
            out = all_reduce(out, self.reduce_dtype)
        return out if self.bias is None else out + self.bias(rows.first)

    def own_share(self, x: jax.Array, rows: Rows) -> jax.Array:
        """What this device's inputs add to the product."""
        return jnp.concatenate([weight.matmul(x, rows) for weight in self.weights], axis=1)


class TokenTable(nnx.Module):
    """A row for each token or position: an embedding, the output head, or both."""

    def __init__(self, parts: Parts, name: str, rows: int, width: int) -> None:
        self.rows, self.reduce_dtype = rows, parts.reduce_dtype
        source = Scope(parts, ("",), "table").source(
            name, Axis.split(rows, parts.devices), Axis(width)
        )
        self.weight = Weight((source,), replace(parts.matmul, quantization=parts.layouts(name)))
        if self.weight.kernel.quantization and name != parts.spec.names.head:
            raise ModelError(f"{name} is a quantized embedding, which is not supported")

    def embed(self, tokens: jax.Array) -> jax.Array:  # [tokens] -> [tokens, width]
        local_size = self.weight.outputs
        rows = self.weight.take_rows(tokens % local_size)
        is_here = tokens // local_size == jax.lax.axis_index(MESH_AXIS)
        return all_reduce(jnp.where(is_here[:, None], rows, 0), self.reduce_dtype)

    def logits(self, x: jax.Array, live_rows: jax.Array) -> jax.Array:  # [rows, vocab]
        local = self.weight.matmul(x, Rows.of_one(0, live_rows))
        return all_gather(local)[:, : self.rows]
