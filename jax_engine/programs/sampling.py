"""The programs that follow the forward pass of a model that generates."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct

from jax_engine.models_flax.context import BuildContext
from jax_engine.models_flax.decoder import Decoder
from jax_engine.models_flax.layers.heads import LMHead
from jax_engine.models_flax.params.sharding import DATA_AXIS
from jax_engine.models_flax.params.weights import bind
from jax_engine.pallas_kernels.numerics import ceil_div
from jax_engine.platforms.platform import Platform
from jax_engine.programs.base import Program, State, rows_from
from jax_engine.programs.batch import Batch
from jax_engine.sampling.metadata import row_views
from jax_engine.sampling.sampler import Sampled, Sampler
from jax_engine.sampling.slot_tables import NO_SLOT, SlotEntries
from jax_engine.sampling.verification import earlier_drafts, verify
from jax_engine.scheduler.runner_interface import REJECTED, TokenMask, TokenScores


class AfterForward(Program):
    """A program that reads no more of the model than its LM head."""

    def settings(self, model: Decoder, context: BuildContext) -> object:
        return model.spec.logit_scale, model.spec.logit_cap


@dataclass(frozen=True, kw_only=True)
class Sample(AfterForward):
    """Logits, processors and the draw, for a bucket of rows. It also verifies the drafts."""

    name, input_axes = "sample", (DATA_AXIS,)
    sampler: Sampler
    vocab_size: int
    slots: int
    replicas: int = 1
    most_drafts: int = 0

    def state(self) -> dict[str, ShapeDtypeStruct]:
        """The slot tables, which are valid only for sequences that use them."""
        shape = self.slots, self.vocab_size
        tables = {
            # Twice the count in the output, plus 1 if it is in the prompt.
            "seen": ShapeDtypeStruct(shape, jnp.int32),
            "bias": ShapeDtypeStruct(shape, jnp.float32),  # -inf outside allowed_token_ids.
        }
        if self.most_drafts:  # Where in the step's tokens each one's last token was drawn.
            tables["last_places"] = ShapeDtypeStruct((self.slots,), jnp.int32)
        return tables

    def inputs(self, size: int) -> tuple[ShapeDtypeStruct]:
        return (ShapeDtypeStruct((2, size, ceil_div(self.vocab_size, 32)), jnp.uint32),)

    def pack(self, size: int, *inputs: dict[int, TokenMask]) -> tuple[np.ndarray | None]:
        if not (masks := inputs[0]):
            return (None,)
        words = np.zeros((self.replicas, *self.inputs(size)[0].shape), np.uint32)
        for row, mask in masks.items():
            own = words[row // size, :, row % size]
            if mask.grammar is not None:
                own[0] = ~np.frombuffer(mask.grammar, "<u4", own.shape[1])
            banned = np.array(mask.banned, np.uint32)
            np.bitwise_or.at(own[1], banned // 32, 1 << banned % 32)
        return (words.reshape(-1, *words.shape[2:]),)

    def temporary_bytes(self, model: Decoder, context: BuildContext, platform: Platform) -> float:
        rows, at_once = self.buckets[-1], self.sampler.rows_at_once
        copies = platform.logits_copies + bool(self.most_drafts)
        logits = copies * min(rows, at_once or rows) + (2 * rows if at_once else 0)
        return 4 * self.vocab_size * logits + 16 * self.sampler.max_logprobs * rows

    def __call__(
        self,
        size: int,
        head: LMHead,
        state: State,
        batch: Batch[jax.Array],
        masks: jax.Array,  # [2, size, ceil(vocab / 32)]: bits set where a token is ruled out
    ) -> tuple[State, Sampled]:
        rows, seen = row_views(batch.rows[:, :size]), state["seen"]
        logits = bind(head, 0, batch.num_rows)(state["hidden"][rows.tokens])
        drafts = None
        if self.most_drafts:
            drafts = earlier_drafts(state["token_ids"], rows, self.most_drafts, self.vocab_size)
        results, scores = self.sampler.sample(logits, rows, masks, seen, state["bias"], drafts)
        slots = last_slots = jnp.where(jnp.arange(size) < batch.num_rows, rows.slots, self.slots)
        changes = {}
        if self.most_drafts:
            results, is_last = verify(results, state["token_ids"], rows)
            slots = jnp.where(results == REJECTED, self.slots, slots)
            last_slots = jnp.where(is_last, slots, self.slots)
            changes["last_places"] = (
                state["last_places"].at[last_slots].set(rows.tokens, mode="drop")
            )
        tokens = jnp.maximum(results, 0)  # The next step may already be queued, and needs an id.
        changes["last_tokens"] = state["last_tokens"].at[last_slots].set(tokens, mode="drop")
        changes["seen"] = seen.at[slots, tokens].add(2, mode="drop")
        return changes, (results, scores)


@dataclass(frozen=True, kw_only=True)
class Score(AfterForward):
    """The log-probabilities of a bucket of prompt tokens, from `start` on."""

    name = "score"
    sampler: Sampler

    def inputs(self, size: int) -> tuple[ShapeDtypeStruct]:
        return (ShapeDtypeStruct((), jnp.int32),)

    def temporary_bytes(self, model: Decoder, context: BuildContext, platform: Platform) -> float:
        return self.buckets[-1] * (4 * 3 * model.spec.vocab_size + 16 * self.sampler.max_logprobs)

    def __call__(
        self, size: int, head: LMHead, state: State, batch: Batch[jax.Array], start: jax.Array
    ) -> tuple[State, TokenScores[jax.Array]]:
        hidden = state["hidden"][rows_from(batch.scored_tokens, start, size)]
        logits = bind(head, 0, batch.num_scored - start)(hidden)
        return {}, self.sampler.score(logits, rows_from(batch.scored_targets, start, size))


class LoadSlot(AfterForward):
    """Fills one slot's tables from a sparse list."""

    name = "load_slot"

    def weights(self, model: Decoder) -> None:
        return None

    def inputs(self, size: int) -> tuple[SlotEntries[Any]]:
        scalars = [ShapeDtypeStruct((), t) for t in (jnp.int32, jnp.bool, jnp.int32, jnp.float32)]
        lists = [ShapeDtypeStruct((size,), t) for t in (*[jnp.int32] * 3, jnp.float32)]
        return (SlotEntries[Any](*scalars, *lists),)

    def __call__(
        self, size: int, _: None, state: State, batch: object, entries: SlotEntries[jax.Array]
    ) -> tuple[State, None]:
        def load(table: jax.Array, start: Any, ids: jax.Array, values: jax.Array) -> jax.Array:
            row = jnp.where(entries.clear, start, table[slot])
            return table.at[slot].set(row.at[ids].set(values, mode="drop"), mode="drop")

        replica, slot = jnp.divmod(entries.slot, slots := len(state["seen"]))
        slot = jnp.where(replica == jax.lax.axis_index(DATA_AXIS), slot, slots)
        source = entries.bias_source
        first_bias = jnp.where(source == NO_SLOT, entries.default_bias, state["bias"][source])
        seen = load(state["seen"], 0, entries.seen_ids, entries.seen)
        bias = load(state["bias"], first_bias, entries.bias_ids, entries.bias)
        return {"seen": seen, "bias": bias}, None
