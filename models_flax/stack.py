"""Calls the layers of a stack, with the data that differs between them."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_engine.models_flax.layer import Layer
from jax_engine.models_flax.parts import Context, Parts
from jax_engine.models_flax.pools import PoolSpec
from jax_engine.models_flax.rope import RopeSpec, Rotation
from jax_engine.pallas_kernels.attention.interface import NO_WINDOW, Pool, RaggedLayout


class Step(NamedTuple):
    """What all the layers of a step share."""

    layout: RaggedLayout
    rotations: dict[RopeSpec, Rotation]
    layer_inputs: jax.Array | None  # [tokens, layers, layer_input_size]


class LayerStack(nnx.Module):
    def __init__(self, parts: Parts, numbers: tuple[int, ...], pools: list[PoolSpec]) -> None:
        self.numbers = numbers
        self.specs = tuple(parts.spec.layers[number] for number in numbers)
        owners = [parts.spec.kv_owner(number) for number in numbers]
        self.pool = next(index for index, pool in enumerate(pools) if owners[0] in pool.layers)
        self.pool_layers = tuple(map(pools[self.pool].layers.index, owners))
        self.on_host = numbers[0] < parts.offloaded_layers
        layer = Layer(parts, numbers)
        self.layer = jax.tree.map(lambda recipe: replace(recipe, on_host=self.on_host), layer)

    def __call__(
        self,
        x: jax.Array,  # [tokens, hidden]
        pools: tuple[Pool, ...],
        entry: jax.Array,  # []
        step: Step,
    ) -> tuple[jax.Array, tuple[Pool, ...]]:
        layer_input = None
        if step.layer_inputs is not None:
            layer_input = step.layer_inputs[:, _look_up(self.numbers, entry)]
        context = Context(
            entry=entry,
            layout=step.layout,
            rotation=self._rotation(entry, step),
            window=_look_up(
                tuple(min(s.window or NO_WINDOW, NO_WINDOW) for s in self.specs), entry
            ),
            pool_layer=_look_up(self.pool_layers, entry),
            layer_input=layer_input,
        )
        layer = self.layer
        if self.on_host:
            layer, context = self._fetch(entry), context._replace(entry=jnp.int32(0))
        x, pool = layer(x, pools[self.pool], context)
        return x, (*pools[: self.pool], pool, *pools[self.pool + 1 :])

    def _fetch(self, entry: jax.Array) -> Layer:
        """Copies one layer's weights from the host, as a stack of one."""

        def fetch(stack: jax.Array) -> jax.Array:
            size = len(stack) // len(self.numbers)
            own = jax.lax.dynamic_slice_in_dim(stack, entry * size, size)
            return jax.device_put(own, jax.memory.Space.Device)

        return jax.tree.map(fetch, self.layer)

    def _rotation(self, entry: jax.Array, step: Step) -> Rotation | None:
        own = [spec.rope for spec in self.specs if spec.rope]
        ropes = list(dict.fromkeys(own))
        if len(ropes) < 2:
            return step.rotations[ropes[0]] if ropes else None
        choice = _look_up(tuple(map(ropes.index, own)), entry)
        rotations = (step.rotations[rope] for rope in ropes)
        return jax.tree.map(lambda *each: jax.lax.select_n(choice, *each), *rotations)


def _look_up(values: tuple[int, ...], index: jax.Array) -> Any:
    steps = set(np.diff(values).tolist())
    if len(steps) > 1:
        return jnp.array(values, jnp.int32)[index]
    return values[0] + max(steps, default=0) * index
