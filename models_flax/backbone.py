"""A model's layers, and the loops over them."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_engine.kv_cache.layout import KVCacheLayout, KVCacheSpec, make_layout
from jax_engine.models_flax.context import BuildContext, ModelInputs
from jax_engine.models_flax.spec import ModelSpec
from jax_engine.models_flax.stack import LayerStack, Places, find_runs, stacking_keys
from jax_engine.pallas_kernels.attention.interface import NO_WINDOW, KVCache


class Activations(NamedTuple):
    """The carry of the loops over layers."""

    hidden: jax.Array  # [tokens, hidden]
    kv_caches: tuple[KVCache, ...]
    # [tokens]: how many of the layers' inputs and the last layer's output were finite, if traced.
    finite_stages: jax.Array
    taps: jax.Array | None = None  # [taps, tokens, hidden]: the inputs of some layers


class Backbone(nnx.Module):
    """The stacks of layers of a decoder, or of a draft head."""

    def __init__(self, spec: ModelSpec, context: BuildContext) -> None:
        self.spec, self.nests_loops = spec, context.nests_loops
        self.cache_layout, places = _lay_out_cache(spec, context)
        runs = find_runs(stacking_keys(spec, context, places))
        self.repeats = tuple(run.repeats for run in runs)
        stacks = ([LayerStack(spec, context, own, places) for own in run.stacks] for run in runs)
        self.runs = nnx.List([nnx.List(each) for each in stacks])

    @property
    def stacks(self) -> list[LayerStack]:
        return [stack for run in self.runs for stack in run]

    def run_layers(
        self,
        x: jax.Array,  # [tokens, hidden]
        inputs: ModelInputs,
        kv_caches: tuple[KVCache, ...],
        layer_inputs: jax.Array | None = None,  # [tokens, layers, size]
        *,
        trace_nans: bool = False,
        taps: tuple[int, ...] = (),
    ) -> Activations:
        metadata, images = inputs.metadata, inputs.images
        positions = metadata.positions if inputs.rope_positions is None else inputs.rope_positions
        rotations = {rope: rope.at(positions, inputs.fields) for rope in self.spec.ropes}
        prepared = {s.numbers: s.prepare(inputs, rotations, layer_inputs) for s in self.stacks}

        def count(stages: jax.Array, x: jax.Array) -> jax.Array:
            # The residual stream keeps a NaN or an infinity, so the count stops at the first.
            return stages + jnp.isfinite(x).all(axis=-1) if trace_nans else stages

        def run_layer(
            stack: LayerStack, first: jax.Array, index: jax.Array, before: Activations
        ) -> Activations:
            x, kept = before.hidden, before.taps
            if kept is not None:  # The other layers write to a spare row.
                rows = jnp.array([(*taps, number).index(number) for number in stack.numbers])
                kept = jax.lax.dynamic_update_index_in_dim(kept, x, rows[first + index], 0)
            x, caches = stack(x, before.kv_caches, first + index, prepared[stack.numbers])
            if images is not None and (levels := images.embeddings.shape[1]) > 1:
                level = jnp.array(stack.numbers)[first + index] + 1
                added = jax.lax.dynamic_index_in_dim(images.embeddings, level, 1, keepdims=False)
                x += jnp.where(images.is_image[:, None] & (level < levels), added, 0)
            return Activations(x, caches, count(before.finite_stages, x), kept)

        def run_pattern(run: int, repeat: jax.Array, state: Activations) -> Activations:
            for stack in self.runs[run]:
                length = len(stack.numbers) // self.repeats[run]
                body = functools.partial(run_layer, stack, repeat * length)
                # XLA would fuse a lone layer with its neighbours, and so round it differently when
                # offload splits a stack. A barrier prevents it, or a bound that XLA cannot foresee.
                if not self.nests_loops and (length == 1 or self.repeats[run] > 1):
                    for index in range(length):
                        state = body(jnp.int32(index), jax.lax.optimization_barrier(state))
                    state = jax.lax.optimization_barrier(state)
                else:
                    one = jnp.minimum(metadata.num_seqs + 1, 1)
                    bound = np.int32(length) if length > 1 else one
                    state = jax.lax.fori_loop(np.int32(0), bound, body, state)
            return state

        kept = jnp.zeros((len(taps) + 1, *x.shape)) if taps else None
        state = Activations(x, kv_caches, count(jnp.zeros_like(inputs.token_ids), x), kept)
        for run, repeats in enumerate(self.repeats):
            body = functools.partial(run_pattern, run)
            state = jax.lax.fori_loop(np.int32(0), np.int32(repeats), body, state)
        if state.taps is None:
            return state
        return state._replace(taps=jnp.stack([state.taps[taps.index(each)] for each in taps]))


def _lay_out_cache(spec: ModelSpec, context: BuildContext) -> tuple[KVCacheLayout, Places]:
    """A layer's keys and values are kept for the widest window that reads them."""
    kv_layers, scope = [*map(spec.kv_layer, range(len(spec.layers)))], spec.scope(context)
    windows: dict[int, int] = {}
    for kv_layer, layer in zip(kv_layers, spec.layers, strict=True):
        window = (context.hybrid_kv_cache and layer.window) or NO_WINDOW
        windows[kv_layer] = max(window, windows.get(kv_layer, 0))
    layout, places = make_layout(
        {
            number: KVCacheSpec(page, window if window < NO_WINDOW else None)
            for number, window in windows.items()
            if (page := spec.layers[number].mixer.page_format(scope))
        }
    )
    return layout, [*map(places.get, kv_layers)]
