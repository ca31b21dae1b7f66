"""The model, a decoder or an encoder. It is built with a `Recipe` in place of each array."""

import functools
from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_engine.models_flax.blocks import Norm, TokenTable
from jax_engine.models_flax.embedding import Embedding
from jax_engine.models_flax.gemma4_blocks import LayerInputs
from jax_engine.models_flax.heads import Head, OutputHead, PoolerHead
from jax_engine.models_flax.parts import Parts, Scope
from jax_engine.models_flax.pools import find_pools
from jax_engine.models_flax.runs import find_runs
from jax_engine.models_flax.stack import LayerStack, Step
from jax_engine.models_flax.weights import Rows
from jax_engine.pallas_kernels.attention.interface import Pool, RaggedLayout


class Activations(NamedTuple):
    hidden: jax.Array  # [tokens, hidden]
    pools: tuple[Pool, ...]
    # [tokens]: how many of the layers' inputs and the last layer's output were finite, if traced.
    finite_stages: jax.Array


class Tokens(NamedTuple):
    """Each is [tokens]."""

    ids: jax.Array
    types: jax.Array  # 1 in the second text of a pair.
    is_long: jax.Array  # Whether the token's sequence is past the spec's rope_switch.


class Decoder(nnx.Module):
    def __init__(self, parts: Parts) -> None:
        self.spec = spec = parts.spec
        names, body = spec.names, Scope(parts, (spec.names.body,))
        self.embedding = Embedding(parts)
        self.layer_inputs = nnx.data(LayerInputs(body) if spec.layer_input_size else None)
        self.norm = Norm(body, names.final_norm)
        self.pooler = nnx.data(spec.pooler and PoolerHead(parts, spec.pooler))
        has_table = not (spec.tied_head or spec.pooler)
        table = (
            TokenTable(parts, names.head, spec.vocab_size, spec.hidden_size) if has_table else None
        )
        self.head = nnx.data(table)

        pools = find_pools(parts)
        runs = find_runs([_kind_of(parts, number) for number in range(spec.num_layers)])
        self.repeats = tuple(run.repeats for run in runs)
        self.nests_loops = parts.nests_loops
        self.runs = nnx.List(
            [
                nnx.List([LayerStack(parts, numbers, pools) for numbers in run.stacks])
                for run in runs
            ]
        )

    @property
    def output_head(self) -> Head:
        if isinstance(self.pooler, PoolerHead):
            return self.pooler
        table = self.embedding.tokens if self.head is None else self.head
        return OutputHead(table, self.spec.logit_cap)

    @property
    def stacks(self) -> list[LayerStack]:
        return [stack for run in self.runs for stack in run]

    def __call__(
        self,
        tokens: Tokens,
        pools: tuple[Pool, ...],
        layout: RaggedLayout,
        *,
        trace_nans: bool,
    ) -> Activations:
        x = self.embedding(tokens.ids, tokens.types, layout)
        if self.spec.is_encoder:
            x = self.norm(x, 0)
        ropes = dict.fromkeys(layer.rope for layer in self.spec.layers if layer.rope)
        rows = Rows.of_one(0, layout.num_tokens)
        step = Step(
            layout,
            {rope: rope.at(layout.positions, tokens.is_long) for rope in ropes},
            None if self.layer_inputs is None else self.layer_inputs(tokens.ids, x, rows),
        )
        layouts = {stack.numbers: stack.layer.attention.prepare(layout) for stack in self.stacks}

        def count(stages: jax.Array, x: jax.Array) -> jax.Array:
            # The residual stream keeps a NaN or an infinity, so the count stops at the first.
            return stages + jnp.isfinite(x).all(axis=-1) if trace_nans else stages

        def run_layer(
            stack: LayerStack, first: jax.Array, index: jax.Array, before: Activations
        ) -> Activations:
            own = step._replace(layout=layouts[stack.numbers])
            x, pools = stack(before.hidden, before.pools, first + index, own)
            return Activations(x, pools, count(before.finite_stages, x))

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
                    bound = np.int32(length) if length > 1 else jnp.minimum(layout.num_seqs, 1)
                    state = jax.lax.fori_loop(np.int32(0), bound, body, state)
            return state

        state = Activations(x, pools, count(jnp.zeros_like(tokens.ids), x))
        for run, repeats in enumerate(self.repeats):
            body = functools.partial(run_pattern, run)
            state = jax.lax.fori_loop(np.int32(0), np.int32(repeats), body, state)
        return state if self.spec.is_encoder else state._replace(hidden=self.norm(state.hidden, 0))


def _kind_of(parts: Parts, number: int) -> Hashable:
    """Equal for layers that can share a loop body. Windows and RoPE bases are data."""
    layer, names = parts.spec.layers[number], parts.spec.names
    expert = [names.expert.format(0) + name for name in (*names.expert_gate_up, names.expert_down)]
    modules = [*names.qkv, names.attention_out, *names.gate_up, names.down, names.router, *expert]
    modules += ["per_layer_input_gate", "per_layer_projection"]
    layouts = tuple(parts.layouts(names.layer_prefix(number) + name) for name in modules)
    rotated_pairs = layer.rope and len(layer.rope.frequencies)
    return layer.shape, rotated_pairs, layouts, number < parts.offloaded_layers
