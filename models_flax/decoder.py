"""The whole model: the embedding, the loops over layers, and the head."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_engine.kv_cache.layout import KVCacheLayout, KVCacheSpec, make_layout
from jax_engine.models_flax.context import BuildContext, ModelInputs
from jax_engine.models_flax.layers.basic import Norm, TokenTable
from jax_engine.models_flax.layers.embedding import Embedding
from jax_engine.models_flax.layers.heads import LMHead, PoolerHead
from jax_engine.models_flax.params.weights import bind
from jax_engine.models_flax.spec import ModelSpec
from jax_engine.models_flax.stack import LayerStack, Places, find_runs, stacking_keys
from jax_engine.pallas_kernels.attention.interface import NO_WINDOW, KVCache


class Activations(NamedTuple):
    """The carry of the loops over layers."""

    hidden: jax.Array  # [tokens, hidden]
    kv_caches: tuple[KVCache, ...]
    # [tokens]: how many of the layers' inputs and the last layer's output were finite, if traced.
    finite_stages: jax.Array


class Decoder(nnx.Module):
    """A decoder or an encoder. It is built with a `ParamSpec` in place of each array."""

    def __init__(self, spec: ModelSpec, context: BuildContext) -> None:
        self.spec, self.nests_loops = spec, context.nests_loops
        root, body = spec.scope(context), spec.scope(context, spec.names.body)
        self.embedding = Embedding(body, spec.embedding, spec.vocab_size, spec.max_positions)
        self.layer_inputs = nnx.data(spec.layer_inputs.build(body) if spec.layer_inputs else None)
        self.embedding_norm, self.norm = (
            nnx.data(Norm(body, name) if name else None)
            for name in (spec.names.embedding_norm, spec.names.final_norm)
        )
        self.pooler = nnx.data(spec.pooler and PoolerHead(root, spec.pooler))
        table = None
        if not (spec.tied_head or spec.pooler):
            table = TokenTable(root, spec.names.head, spec.vocab_size, spec.hidden_size)
        self.head = nnx.data(table)
        self.cache_layout, places = _lay_out_cache(spec, context)
        runs = find_runs(stacking_keys(spec, context, places))
        self.repeats = tuple(run.repeats for run in runs)
        stacks = ([LayerStack(spec, context, own, places) for own in run.stacks] for run in runs)
        self.runs = nnx.List([nnx.List(each) for each in stacks])

    @property
    def output_head(self) -> LMHead | PoolerHead:
        if isinstance(self.pooler, PoolerHead):
            return self.pooler
        return LMHead(
            self.head or self.embedding.tokens, self.spec.logit_scale, self.spec.logit_cap
        )

    @property
    def stacks(self) -> list[LayerStack]:
        return [stack for run in self.runs for stack in run]

    def __call__(
        self, inputs: ModelInputs, kv_caches: tuple[KVCache, ...], *, trace_nans: bool
    ) -> Activations:
        metadata = inputs.metadata
        unstacked = self.embedding, self.embedding_norm, self.layer_inputs, self.norm
        embedding, embedding_norm, layer_inputs, norm = bind(unstacked, 0, metadata.num_tokens)
        x = embedding(inputs) if embedding_norm is None else embedding_norm(embedding(inputs))
        rotations = {rope: rope.at(metadata.positions, inputs.fields) for rope in self.spec.ropes}
        extra = None if layer_inputs is None else layer_inputs(inputs.token_ids, x)
        prepared = {stack.numbers: stack.prepare(inputs, rotations, extra) for stack in self.stacks}

        def count(stages: jax.Array, x: jax.Array) -> jax.Array:
            # The residual stream keeps a NaN or an infinity, so the count stops at the first.
            return stages + jnp.isfinite(x).all(axis=-1) if trace_nans else stages

        def run_layer(
            stack: LayerStack, first: jax.Array, index: jax.Array, before: Activations
        ) -> Activations:
            x, caches = stack(
                before.hidden, before.kv_caches, first + index, prepared[stack.numbers]
            )
            return Activations(x, caches, count(before.finite_stages, x))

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

        state = Activations(x, kv_caches, count(jnp.zeros_like(inputs.token_ids), x))
        for run, repeats in enumerate(self.repeats):
            body = functools.partial(run_pattern, run)
            state = jax.lax.fori_loop(np.int32(0), np.int32(repeats), body, state)
        return state if norm is None else state._replace(hidden=norm(state.hidden))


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
