"""Runs a layer that a user wrote, which sees neither shards, stacks nor the KV cache."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
from flax import nnx

from jax_engine.errors import ModelError
from jax_engine.models_flax.context import LayerContext, Scope
from jax_engine.models_flax.layers.base import Mixer
from jax_engine.models_flax.layers.basic import Linear, Norm
from jax_engine.models_flax.params.sharding import Axis
from jax_engine.models_flax.params.specs import ParamSpec
from jax_engine.models_flax.params.weights import Vector
from jax_engine.models_flax.spec import Layer, LayerSpec
from jax_engine.pallas_kernels.attention.interface import KVCache
from jax_engine.utils import checks


@dataclass(frozen=True, kw_only=True)
class OwnLayerSpec(LayerSpec):
    """The settings of `OwnLayer`."""

    make: Callable[[dict[str, Any], "LayerBuilder"], Any]
    config: str  # As JSON, which can be hashed.


class LayerBuilder:
    """Makes a layer's blocks. A name is a module's in the checkpoint, within the layer."""

    def __init__(self, scope: Scope, spec: LayerSpec) -> None:
        self._scope, self._spec = scope, spec

    def attention(self) -> Callable[[jax.Array, Any], jax.Array]:
        """The base family's attention. Call it once, as `attention(x, context)`."""
        return _OwnAttention(self._spec.mixer.build(self._scope))

    def mlp(self) -> Callable[[jax.Array, Any], jax.Array]:
        """The base family's MLP or experts, called as `mlp(x, context)`."""
        return _OwnMlp(self._spec.mlp.build(self._scope))

    def norm(self, name: str, size: int | None = None) -> Callable[[jax.Array], jax.Array]:
        """The base family's kind of norm, by default over the hidden size."""
        return Norm(self._scope, name, size)

    def linear(
        self, name: str, inputs: int, outputs: int, *, bias: bool = False, split: str | None = None
    ) -> Callable[[jax.Array], jax.Array]:
        """`split` is "outputs" for a column-parallel one, and "inputs" for a row-parallel one."""
        checks.optional(checks.one_of("inputs", "outputs"))("split", split)
        axes = {"inputs": Axis(inputs), "outputs": Axis(outputs)}
        if split is not None:
            axes[split] = Axis.split(axes[split].size, self._scope.context.tp_size)
        return Linear(self._scope, [name], [axes["outputs"]], axes["inputs"], bias=bias)

    def vector(self, name: str, size: int) -> Callable[[], jax.Array]:
        """Any other tensor with one axis, by its whole name. Calling it gives [1, size]."""
        return Vector(self._scope.source(name, Axis(size)))


@dataclass
class _Call:
    """What a user's layer passes on to its blocks."""

    kv_cache: KVCache
    context: LayerContext
    attention_calls: int = 0


class _OwnAttention(nnx.Module):
    """Threads the KV cache past the user's code."""

    def __init__(self, mixer: Mixer) -> None:
        self.mixer = mixer

    def __call__(self, x: jax.Array, call: _Call) -> jax.Array:  # [tokens, hidden]
        out, call.kv_cache = self.mixer(x, call.kv_cache, call.context)
        call.attention_calls += 1
        return out


class _OwnMlp(nnx.Module):
    """A feed-forward block that takes a user's context."""

    def __init__(self, block: Any) -> None:
        self.block = block

    def __call__(self, x: jax.Array, call: _Call) -> jax.Array:  # [tokens, hidden]
        return self.block(x, call.context)


class OwnLayer(Layer):
    """The engine's side of a user's layer."""

    def __init__(self, scope: Scope, spec: OwnLayerSpec) -> None:
        self.module = spec.make(json.loads(spec.config), LayerBuilder(scope, spec))
        leaves = jax.tree.leaves(self.module)
        if not isinstance(self.module, nnx.Module) or not all(
            isinstance(x, ParamSpec) for x in leaves
        ):
            raise ModelError(
                "a ModelFamily's layer must be an nnx.Module whose parameters all come from its "
                "LayerBuilder"
            )
        if len(self._mixers) != 1:
            raise ModelError("a ModelFamily's layer must keep one attention() in an attribute")

    @property
    def attention(self) -> Mixer:  # type: ignore[override]
        return self._mixers[0]

    @property
    def _mixers(self) -> list[Mixer]:
        return [each for _, each in nnx.iter_graph(self.module) if isinstance(each, Mixer)]

    def __call__(
        self, x: jax.Array, kv_cache: KVCache, context: LayerContext
    ) -> tuple[jax.Array, KVCache]:
        call = _Call(kv_cache, context)
        x = self.module(x, call)
        if call.attention_calls != 1:  # A second call would overwrite the first one's keys.
            raise ModelError("a ModelFamily's layer must call its attention exactly once")
        return x, call.kv_cache
