"""The functions that run on the device, each as one device of the mesh sees it."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jax_engine.device.batch import UNREAD_TOKEN, BatchFormat, ragged_layout, row_views
from jax_engine.device.pooling import pool_sequences
from jax_engine.device.sampler import Sampler
from jax_engine.device.slot_tables import NO_SLOT, SlotEntries
from jax_engine.device.state import DeviceState
from jax_engine.models_flax.decoder import Decoder, Tokens
from jax_engine.models_flax.heads import OutputHead, PoolerHead
from jax_engine.pallas_kernels.numerics import pad_axis
from jax_engine.scheduling.runner_interface import NO_FAULT, UNTRACED_FAULT, TokenScores


@dataclass(frozen=True, kw_only=True)
class StepFunctions:
    format: BatchFormat
    sampler: Sampler
    pooling: str  # How a pooling model pools whole sequences.
    debug_nans: bool

    def trunk(
        self, tokens: int, model: Decoder, state: DeviceState, words: jax.Array
    ) -> tuple[DeviceState, tuple[jax.Array, jax.Array]]:
        """Runs the model on a bucket of `tokens`.

        Returns each sequence's fault [max_seqs], and `words`, which so stays on the device.
        """
        batch = self.format.unpack(words)
        layout = ragged_layout(batch, tokens)
        ids = batch.tokens[:tokens]
        ids = jnp.where(ids == UNREAD_TOKEN, state.last_tokens[batch.slots[layout.token_seqs]], ids)
        is_long = batch.is_long[layout.token_seqs] > 0
        types = (layout.positions >= batch.second_texts[layout.token_seqs]).astype(jnp.int32)
        out = model(Tokens(ids, types, is_long), state.pools, layout, trace_nans=self.debug_nans)

        is_faulty = ~jnp.isfinite(out.hidden).all(axis=-1) & (
            jnp.arange(tokens) < layout.num_tokens
        )
        sound = jnp.iinfo(jnp.int32).max
        stages = jnp.where(
            is_faulty, out.finite_stages if self.debug_nans else UNTRACED_FAULT, sound
        )
        faults = jnp.full_like(batch.kv_lens, sound).at[layout.token_seqs].min(stages)
        state = state._replace(pools=out.pools, hidden=state.hidden.at[:tokens].set(out.hidden))
        return state, (jnp.where(faults == sound, NO_FAULT, faults), words)

    def sample(
        self,
        num_rows: int,
        head: OutputHead,
        state: DeviceState,
        words: jax.Array,
        masks: jax.Array,  # [2, num_rows, ceil(vocab / 32)]: bits set where a token is ruled out
    ) -> tuple[DeviceState, tuple[jax.Array, TokenScores[jax.Array]]]:
        batch = self.format.unpack(words)
        rows = row_views(batch.rows[:, :num_rows])
        logits = head(state.hidden[rows.tokens], batch.num_rows)
        results, scores = self.sampler.sample(logits, rows, masks, state.seen, state.bias)

        tokens = jnp.maximum(results, 0)  # The next step may already be queued, and needs an id.
        slots = jnp.where(jnp.arange(num_rows) < batch.num_rows, rows.slots, len(state.seen))
        state = state._replace(
            last_tokens=state.last_tokens.at[slots].set(tokens, mode="drop"),
            seen=state.seen.at[slots, tokens].add(2, mode="drop"),
        )
        return state, (results, scores)

    def score(
        self,
        num_rows: int,
        head: OutputHead,
        state: DeviceState,
        words: jax.Array,
        start: jax.Array,
    ) -> tuple[DeviceState, TokenScores[jax.Array]]:
        """Scores `num_rows` of the step's prompt tokens, which bounds the logits held at once."""
        batch = self.format.unpack(words)
        tokens, targets = (
            _rows_from(each, start, num_rows)
            for each in (batch.scored_tokens, batch.scored_targets)
        )
        logits = head(state.hidden[tokens], batch.num_scored - start)
        return state, self.sampler.score(logits, targets)

    def pool(
        self, _size: int, head: PoolerHead, state: DeviceState, words: jax.Array
    ) -> tuple[DeviceState, jax.Array]:
        """Returns [max_seqs, width], which is the result for each chunk that ends its request."""
        batch = self.format.unpack(words)
        layout = ragged_layout(batch, len(state.hidden))
        kept, pooled = pool_sequences(self.pooling, state.hidden, state.pooled[batch.slots], layout)
        slots = jnp.where(jnp.arange(len(kept)) < batch.num_seqs, batch.slots, len(kept))
        state = state._replace(pooled=state.pooled.at[slots].set(kept, mode="drop"))
        return state, head(pooled, batch.num_seqs)

    def project(
        self,
        num_rows: int,
        head: PoolerHead,
        state: DeviceState,
        words: jax.Array,
        start: jax.Array,
    ) -> tuple[DeviceState, jax.Array]:
        """The same for single tokens, `num_rows` at a time."""
        batch = self.format.unpack(words)
        tokens = _rows_from(batch.scored_tokens, start, num_rows)
        return state, head(state.hidden[tokens], batch.num_scored - start)

    def load_slot(
        self, _size: int, _weights: None, state: DeviceState, entries: SlotEntries[jax.Array]
    ) -> tuple[DeviceState, None]:
        def load(table: jax.Array, start: Any, ids: jax.Array, values: jax.Array) -> jax.Array:
            row = jnp.where(entries.clear, start, table[entries.slot])
            return table.at[entries.slot].set(row.at[ids].set(values, mode="drop"))

        source = entries.bias_source
        first_bias = jnp.where(source == NO_SLOT, entries.default_bias, state.bias[source])
        seen = load(state.seen, 0, entries.seen_ids, entries.seen)
        bias = load(state.bias, first_bias, entries.bias_ids, entries.bias)
        return state._replace(seen=seen, bias=bias), None


def _rows_from(array: jax.Array, start: jax.Array, count: int) -> jax.Array:
    return jax.lax.dynamic_slice_in_dim(pad_axis(array, 0, len(array) + count), start, count)
