"""Gated DeltaNet in plain XLA, for any back end.

Sequences with one new token are taken together. The others go through a loop over their chunks,
whose length follows the tokens that exist.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_engine.pallas_kernels.attention.interface import AttentionMetadata, KVCache
from jax_engine.pallas_kernels.delta_net import chunks
from jax_engine.pallas_kernels.delta_net.chunks import Tokens
from jax_engine.pallas_kernels.delta_net.interface import DeltaInputs, DeltaNetKernel, StatePages
from jax_engine.pallas_kernels.numerics import ceil_div, pad_axis, round_up

_TILE = 8, 128  # Given a part of a tile, a TPU stores an array transposed and copies it to use it.
_Carry = tuple[jax.Array, KVCache]  # The output so far, and the cache.
# Stores the states after some tokens, which have a leading axis or are one.
_Store = Callable[[KVCache, jax.Array, jax.Array], KVCache]


class _Schedule(NamedTuple):
    """A step's work, for every layer. All arrays are of token numbers, unless they say."""

    pages: StatePages
    taps: jax.Array  # [tokens, conv_width]: rows of the new inputs, and then of the histories
    singles: jax.Array  # [seqs, padded]: of the sequences that have one; then past the end
    num_singles: jax.Array  # []
    chunk_numbers: jax.Array  # [tokens]
    chunk_starts: jax.Array  # [tokens]: in the other sequences
    num_chunks: jax.Array  # []
    is_first: jax.Array  # [tokens]: of its sequence's new ones


@dataclass(frozen=True, kw_only=True)
class XlaDeltaNet(DeltaNetKernel):
    """The chunked delta rule, over states that are updated in place."""

    tile_size: int = 64
    decode_block: int = 32  # Sequences with one token that are taken together.

    def page_formats(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        rows = round_up(ceil_div((self.conv_width - 1) * self.channels, _TILE[1]), _TILE[0])
        shapes = (rows, _TILE[1]), (self.group, self.key_dim, self.value_dim)
        return tuple(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes)

    def temporaries(self, tokens: int, seqs: int) -> float:
        tiles = self.group * (5 * self.tile_size + 3 * self.key_dim + 3 * self.value_dim)
        states = 2 * min(seqs, self.decode_block) * self.group * self.key_dim * self.value_dim
        histories = 2 * seqs * self.conv_width * self.channels
        return 2 * self.channels + histories / tokens + max(tiles, states / tokens)

    def prepare(self, metadata: AttentionMetadata, pages: StatePages) -> _Schedule:
        seqs, lengths, count = metadata.token_seqs, metadata.query_lens, len(metadata.positions)
        tokens, kept = jnp.arange(count), self.conv_width - 1
        offsets = tokens - metadata.query_starts[seqs]
        back = jnp.arange(kept, -1, -1)[None]
        in_history = (count + (seqs + 1) * kept + offsets)[:, None] - back
        singles = jnp.sort(jnp.where(lengths == 1, metadata.query_starts[:-1], count))
        padding = -len(singles) % min(len(singles), self.decode_block)
        is_chunked = (tokens < metadata.num_tokens) & (lengths[seqs] > 1)
        follows_store = jnp.roll(pages.targets, 1) >= 0
        starts = ~is_chunked | (offsets == 0) | follows_store | (tokens % self.tile_size == 0)
        schedule = _Schedule(
            pages=pages,
            taps=jnp.where(offsets[:, None] >= back, tokens[:, None] - back, in_history),
            singles=jnp.pad(singles, (0, padding), constant_values=count),
            num_singles=(lengths == 1).sum(),
            chunk_numbers=jnp.cumsum(starts),
            chunk_starts=jnp.sort(jnp.where(starts & is_chunked, tokens, count)),
            num_chunks=(starts & is_chunked).sum(),
            is_first=offsets == 0,
        )
        return jax.lax.optimization_barrier(schedule)  # Or XLA moves parts into the loop.

    def __call__(
        self, inputs: DeltaInputs, cache: KVCache, layer: jax.Array, metadata: AttentionMetadata
    ) -> tuple[jax.Array, KVCache]:
        schedule: _Schedule = metadata.schedule
        histories = self._histories(cache[0], layer, schedule.pages.sources, metadata)
        rows = jnp.concatenate([inputs.mixed, histories])
        convolved = sum(rows[schedule.taps[:, i]] * w[None] for i, w in enumerate(inputs.conv))
        edges = [self.key_dim, 2 * self.key_dim]
        queries, keys, values = jnp.split(jax.nn.silu(convolved), edges, axis=-1)
        values = values.reshape(*inputs.beta.shape, -1)
        queries, keys = _unit(queries) * self.key_dim**-0.5, _unit(keys)
        tokens = Tokens(queries, keys, values, inputs.log_decay, inputs.beta)

        def store(cache: KVCache, after: jax.Array, states: jax.Array) -> KVCache:
            pages = schedule.pages.targets.at[after].get(mode="fill", fill_value=-1)
            pages = jnp.where(pages < 0, cache[0].shape[1], pages)
            recent = rows[schedule.taps[after, 1:]].swapaxes(-3, -2)
            flat = recent.reshape(*recent.shape[:-2], -1)
            flat = pad_axis(flat, -1, cache[0].shape[3] * cache[0].shape[4])
            new = flat.reshape(*flat.shape[:-1], *cache[0].shape[3:]), states
            pairs = zip(cache, new, strict=True)
            return tuple(array.at[layer, pages].set(each, mode="drop") for array, each in pairs)

        carry = self._decode(tokens, (jnp.zeros_like(values), cache), layer, schedule, store)
        if len(values) == 1:
            return carry

        def prefill(_: jax.Array, carry: _Carry) -> _Carry:
            own, out = jax.lax.optimization_barrier((tokens, carry[0]))  # Keeps the work in here.
            return self._prefill(own, (out, carry[1]), layer, schedule, store)

        # A step of decodes skips it. In a conditional, XLA might copy the cache.
        return jax.lax.fori_loop(0, jnp.minimum(schedule.num_chunks, 1), prefill, carry)

    def _histories(
        self, array: jax.Array, layer: jax.Array, sources: jax.Array, metadata: AttentionMetadata
    ) -> jax.Array:  # [seqs * (conv_width - 1), key_heads, channels]
        stored = _load(array, layer, sources[metadata.query_starts[:-1]])
        (seqs, heads), kept = stored.shape[:2], self.conv_width - 1
        own = stored.reshape(seqs, heads, -1)[..., : kept * self.channels]
        return own.reshape(seqs, heads, kept, -1).swapaxes(1, 2).reshape(seqs * kept, heads, -1)

    def _decode(
        self, tokens: Tokens, carry: _Carry, layer: jax.Array, schedule: _Schedule, store: _Store
    ) -> _Carry:
        size = min(self.decode_block, len(schedule.singles))

        def visit(index: jax.Array | int, carry: _Carry) -> _Carry:
            out, cache = carry
            own = jax.lax.dynamic_slice_in_dim(schedule.singles, index * size, size)
            states = _load(cache[1], layer, schedule.pages.sources[own])
            result, states = chunks.advance_one(Tokens(*(each[own] for each in tokens)), states)
            # Every read of the states comes before their update, which so needs no copy. With more
            # axes, XLA would choose an order for them here, and then transpose them back.
            result, rows = jax.lax.optimization_barrier(
                (result, states.reshape(-1, self.value_dim))
            )
            return out.at[own].set(result, mode="drop"), store(
                cache, own, rows.reshape(states.shape)
            )

        if size == len(schedule.singles):
            return visit(0, carry)
        return jax.lax.fori_loop(0, -(-schedule.num_singles // size), visit, carry)

    def _prefill(
        self, tokens: Tokens, carry: _Carry, layer: jax.Array, schedule: _Schedule, store: _Store
    ) -> _Carry:
        count = len(tokens.values)
        size = min(self.tile_size, count)

        def tiled(array: jax.Array) -> jax.Array:
            return pad_axis(array, 0, round_up(count, size)).reshape(-1, size, *array.shape[1:])

        # A mask of zeros would not keep one sequence's NaN from the others in its tile.
        poison = sum((each - each).reshape(count, -1).sum(axis=1) for each in tokens)
        finite = Tokens(*(tiled(jnp.where(jnp.isfinite(each), each, 0)) for each in tokens))
        numbers = tiled(schedule.chunk_numbers)
        tiles = chunks.make_tiles(finite, numbers)

        def visit(index: jax.Array, carry: tuple[jax.Array, _Carry]) -> tuple[jax.Array, _Carry]:
            state, (out, cache) = carry
            first = schedule.chunk_starts[index]
            tile, is_own = first // size, numbers[first // size] == schedule.chunk_numbers[first]
            stored = _load(cache[1], layer, schedule.pages.sources[first])
            state = jnp.where(schedule.is_first[first], stored, state)
            last, is_own = first + is_own.sum() - 1, is_own.reshape(1, 1, -1, 1)
            own = chunks.Tiles(*(each[tile] for each in tiles))
            result, state = jax.lax.optimization_barrier(
                chunks.advance(own, state, is_own, last % size)
            )
            out = out.at[tile].set(jnp.where(is_own, result, out[tile]))
            return state, (out, store(cache, last, state))

        out, cache = carry
        start = jnp.zeros(cache[1].shape[2:], jnp.float32), (jnp.moveaxis(tiled(out), 1, 3), cache)
        _, (out, cache) = jax.lax.fori_loop(0, schedule.num_chunks, visit, start)
        out = jnp.moveaxis(out, 3, 1).reshape(-1, *tokens.values.shape[1:])[:count]
        return out + jnp.reshape(poison, (-1, 1, 1, 1)), cache


def _load(array: jax.Array, layer: jax.Array, pages: jax.Array) -> jax.Array:
    """Pages [...] of one layer. That of number -1 is zeros."""
    exists = (pages >= 0).reshape(*pages.shape, *(1,) * (array.ndim - 2))
    return jnp.where(exists, array[layer, pages], 0)


def _unit(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt((x * x).sum(axis=-1, keepdims=True) + 1e-6)
