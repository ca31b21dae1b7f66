"""Like layers share stacked parameters and a loop body, so depth adds no compile time."""

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_engine.kv_cache.layout import LayerPlace
from jax_engine.models_flax.context import BuildContext, LayerContext, ModelInputs
from jax_engine.models_flax.layers.lora import Lora, tokens_per_slot
from jax_engine.models_flax.layers.mlp import Mlp
from jax_engine.models_flax.params.specs import MatrixSpec
from jax_engine.models_flax.params.weights import bind
from jax_engine.models_flax.rope import RopeSpec, Rotation
from jax_engine.models_flax.spec import Layer, LayerSpec, ModelSpec
from jax_engine.pallas_kernels.attention.interface import NO_WINDOW, AttentionMetadata, KVCache

Places = list[LayerPlace | None]  # By layer. None has no KV cache.


class StackInputs(NamedTuple):
    """What the layers of a stack take their `LayerContext` from."""

    fields: dict[str, jax.Array]
    metadata: AttentionMetadata
    page_tables: jax.Array | None  # [tables, seqs, pages_per_seq], if its layers differ in them
    rotations: list[Rotation]
    layer_inputs: jax.Array | None  # [tokens, layers, size]
    lora_counts: jax.Array | None  # [slots]: the tokens of each adapter
    num_read: jax.Array | None  # []: as in ModelInputs, if it has the last layer


class LayerStack(nnx.Module):
    """One `Layer` whose parameters have a leading axis over the layers in `numbers`."""

    def __init__(
        self, spec: ModelSpec, context: BuildContext, numbers: tuple[int, ...], places: Places
    ) -> None:
        self.numbers, self.specs = numbers, tuple(spec.layers[number] for number in numbers)
        own = [places[number] for number in numbers]
        self.cache_array = None if own[0] is None else own[0].array
        self.cache_indices = tuple(place.layer_index if place else 0 for place in own)
        self.page_tables = tuple(place.page_table if place else 0 for place in own)
        self.on_host = numbers[0] < context.offloaded_layers
        self.lora, self.is_last = context.lora, numbers[-1] == len(spec.layers) - 1
        self.is_causal_if_full = bool(spec.vision and spec.vision.is_causal_if_full)
        self.layer: Layer = jax.tree.map(
            lambda param: replace(param, on_host=self.on_host and param.role == "model"),
            _build(spec, context, numbers),
        )

    def prepare(
        self,
        inputs: ModelInputs,
        rotations: dict[RopeSpec, Rotation],
        layer_inputs: jax.Array | None,
    ) -> StackInputs:
        """The work that stays outside the loop over layers."""
        tables = [inputs.page_tables[table] for table in dict.fromkeys(self.page_tables)]
        metadata = inputs.metadata._replace(page_table=tables[0])
        return StackInputs(
            inputs.fields,
            self.layer.attention.prepare(inputs._replace(metadata=metadata)),
            jnp.stack(tables) if len(tables) > 1 else None,
            [rotations[rope] for rope in dict.fromkeys(s.rope for s in self.specs if s.rope)],
            layer_inputs,
            tokens_per_slot(inputs, self.lora.slots) if self.lora else None,
            inputs.num_read if self.is_last else None,
        )

    def __call__(
        self,
        x: jax.Array,  # [tokens, hidden]
        kv_caches: tuple[KVCache, ...],
        index: jax.Array,  # []: which of the stack's layers
        inputs: StackInputs,
    ) -> tuple[jax.Array, tuple[KVCache, ...]]:
        context, array = self._context(index, inputs), self.cache_array
        if self.on_host:
            context = context._replace(layer_index=jnp.int32(0))

        def select(part: Any) -> Any:
            if isinstance(part, Lora) and inputs.lora_counts is not None:
                return bind(part, index * len(inputs.lora_counts), inputs.lora_counts)
            own = self._fetch(part, index) if self.on_host else part
            return bind(own, context.layer_index, context.metadata.num_tokens)

        layer = jax.tree.map(select, self.layer, is_leaf=lambda part: isinstance(part, Lora))
        if (
            inputs.num_read is not None
            and isinstance(vars(layer).get("mlp"), Mlp)
            and not self.lora
        ):
            is_last = index == len(self.numbers) - 1  # Its MLP adds nothing to the KV cache.
            rows = jnp.where(is_last, inputs.num_read, context.metadata.num_tokens)
            vars(layer)["mlp"] = bind(layer.mlp, context.layer_index, rows)
        with jax.named_scope(f"layers_{self.numbers[0]}_to_{self.numbers[-1]}"):
            if array is None:
                return layer(x, (), context)[0], kv_caches
            x, kv_cache = layer(x, kv_caches[array], context)
        return x, (*kv_caches[:array], kv_cache, *kv_caches[array + 1 :])

    def _context(self, index: jax.Array, inputs: StackInputs) -> LayerContext:
        fields, metadata, tables, rotations, layer_inputs, *_ = inputs
        if tables is not None:
            metadata = metadata._replace(page_table=tables[_choice(self.page_tables, index)])
        rotation = rotations[0] if rotations else None
        if len(rotations) > 1:
            choice = _choice(tuple(spec.rope for spec in self.specs), index)
            rotation = jax.tree.map(lambda *each: jax.lax.select_n(choice, *each), *rotations)
        windows = tuple(min(spec.window or NO_WINDOW, NO_WINDOW) for spec in self.specs)
        own = None if layer_inputs is None else layer_inputs[:, _look_up(self.numbers, index)]
        window, cache_index = _look_up(windows, index), _look_up(self.cache_indices, index)
        if metadata.ends is not None and self.is_causal_if_full:
            metadata = metadata._replace(ends=jnp.where(window < NO_WINDOW, metadata.ends, 0))
        return LayerContext(index, fields, metadata, rotation, window, cache_index, own)

    def _fetch(self, stack: jax.Array, index: jax.Array) -> jax.Array:
        """Copies one layer's part from the host, as a stack of one."""
        size = len(stack) // len(self.numbers)
        own = jax.lax.dynamic_slice_in_dim(stack, index * size, size)
        return jax.device_put(own, jax.memory.Space.Device)


class Run(NamedTuple):
    """One loop over a repeated pattern of layers. Each part of the pattern is one stack."""

    repeats: int
    stacks: tuple[tuple[int, ...], ...]  # The layers' numbers, through all the repeats.


def find_runs(kinds: Sequence[Hashable]) -> list[Run]:
    """`kinds` has equal values for layers that can share a loop body."""
    stretches = [
        list(group) for _, group in itertools.groupby(range(len(kinds)), kinds.__getitem__)
    ]
    keys = [(kinds[stretch[0]], len(stretch)) for stretch in stretches]

    def repeats_of(start: int, period: int) -> int:
        count, pattern = 1, keys[start : start + period]
        while keys[start + count * period :][:period] == pattern:
            count += 1
        return count

    runs, start = [], 0
    while start < len(keys):
        periods = range(1, len(keys) - start + 1)
        period = max(periods, key=lambda period: (repeats_of(start, period) - 1) * period)
        repeats = repeats_of(start, period)
        own = stretches[start : start + repeats * period]
        stacks = tuple(tuple(itertools.chain(*own[place::period])) for place in range(period))
        runs.append(Run(repeats, stacks))
        start += repeats * period
    return runs


def stacking_keys(spec: ModelSpec, context: BuildContext, places: Places) -> list[Hashable]:
    """Equal for layers that have the same blocks, quantization, placement and cache array."""
    matrices: dict[LayerSpec, list[str]] = {}
    keys: list[Hashable] = []
    for number, (layer, place) in enumerate(zip(spec.layers, places, strict=True)):
        blocks = replace(layer, rope=None, window=None, kv_layer=None)
        prefix = spec.names.layer_prefix(number)
        if blocks not in matrices:
            params = jax.tree.leaves(_build(spec, replace(context, lora=None), (number,)))
            sources = (s for each in params if isinstance(each, MatrixSpec) for s in each.sources)
            matrices[blocks] = [source.names[0].removeprefix(prefix) for source in sources]
        layouts = tuple(context.layouts(prefix + name) for name in matrices[blocks])
        rotated = layer.rope and len(layer.rope.frequencies)
        is_offloaded = number < context.offloaded_layers
        keys.append((blocks, layouts, rotated, is_offloaded, place and place.array))
    return keys


def _build(spec: ModelSpec, context: BuildContext, numbers: tuple[int, ...]) -> Layer:
    names, layer = spec.names, spec.layers[numbers[0]]
    scope = replace(
        spec.scope(context),
        prefixes=tuple(map(names.layer_prefix, numbers)),
        kv_prefixes=tuple(names.layer_prefix(spec.kv_layer(number)) for number in numbers),
        form="transposed" if names.transposed else "plain",
        lora=context.lora,
    )
    return layer.module(scope, layer)


def _choice(values: tuple[Hashable, ...], index: jax.Array) -> jax.Array:
    """The place of `values[index]` among the distinct values."""
    return _look_up(tuple(map(list(dict.fromkeys(values)).index, values)), index)


def _look_up(values: tuple[int, ...], index: jax.Array) -> Any:
    """`values[index]`, with no gather if they are evenly spaced."""
    steps = set(np.diff(values).tolist())
    if len(steps) > 1:
        return jnp.array(values, jnp.int32)[index]
    return values[0] + max(steps, default=0) * index
