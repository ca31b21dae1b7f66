"""The programs that run a drafter. The host dispatches them in turn, and reads nothing.

`draft_extend` brings the drafter up to each sequence's last token. Then `draft_sample` draws a
draft, and `draft_forward` takes it in, for as many as the step has.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct
from numpy.typing import ArrayLike

from jax_engine.models_flax.batch_fields import BatchField
from jax_engine.models_flax.context import BuildContext, ModelInputs
from jax_engine.models_flax.decoder import Decoder
from jax_engine.pallas_kernels.attention.interface import AttentionMetadata
from jax_engine.pallas_kernels.numerics import ceil_div
from jax_engine.platforms.platform import Platform
from jax_engine.programs.base import Program, State
from jax_engine.programs.batch import Batch, model_inputs
from jax_engine.programs.forward import pass_bytes, read_tokens
from jax_engine.sampling.metadata import SamplingMetadata, row_views
from jax_engine.sampling.sampler import Sampler
from jax_engine.scheduler.sequence import UNREAD_TOKEN, Chunk


class NextToken(BatchField):
    """The token after a chunk. A head pairs each hidden state with the token that follows it."""

    name, per = "next_token", "sequence"

    def fill(self, chunk: Chunk) -> ArrayLike:
        return UNREAD_TOKEN if chunk.samples else chunk.seq.tokens[chunk.end]


@dataclass(frozen=True, kw_only=True)
class _DraftProgram(Program):
    """A program that reads the drafter, and what that shares with its target."""

    slots: int

    def weights(self, model: Decoder) -> Decoder:
        return model

    def _run(
        self,
        model: Decoder,
        state: State,
        inputs: ModelInputs,
        previous: jax.Array | None,  # [tokens, hidden]
    ) -> tuple[jax.Array, State]:
        """The drafter's arrays and its page table are the last of the KV cache's."""
        caches, count = state["kv_caches"], len(model.drafter.cache_layout.arrays)
        hidden, own = model.drafter.draft(model, inputs, previous, caches[-count:])
        return hidden, {"kv_caches": (*caches[:-count], *own)}


@dataclass(frozen=True, kw_only=True)
class DraftExtend(_DraftProgram):
    """A head runs after the sampler, on the target's batch. A draft model has its own batch."""

    name, uses_kv_cache = "draft_extend", True
    hidden_size: int
    num_taps: int  # The first of those that the forward pass leaves.
    is_head: bool

    @property
    def batch_fields(self) -> tuple[BatchField, ...]:
        return (NextToken(),) if self.is_head else ()

    def state(self) -> dict[str, ShapeDtypeStruct]:
        """What each sequence's next draft is drawn from."""
        return {"draft_hidden": ShapeDtypeStruct((self.slots, self.hidden_size), jnp.float32)}

    def temporary_bytes(self, model: Decoder, context: BuildContext, platform: Platform) -> float:
        tokens = self.buckets[-1]
        joined = 4 * tokens * 4 * model.spec.hidden_size * self.is_head
        return pass_bytes(model.drafter, context, platform, tokens, self.slots) + joined

    def __call__(
        self, tokens: int, model: Decoder, state: State, batch: Batch[jax.Array]
    ) -> tuple[State, None]:
        inputs, is_live = model_inputs(batch, tokens), jnp.arange(self.slots) < batch.num_seqs
        places, previous = batch.query_starts[1:] - 1, None
        if self.is_head:
            following = batch.fields[NextToken()]
            is_drawn = following == UNREAD_TOKEN
            places = jnp.where(is_drawn, state["last_places"][batch.slots], places)
            following = jnp.where(is_drawn, state["last_tokens"][batch.slots], following)
            ids = jnp.roll(state["token_ids"][:tokens], -1)
            ids = ids.at[jnp.where(is_live, places, tokens)].set(following, mode="drop")
            given = state["taps"][: self.num_taps] if self.num_taps else state["hidden"]
            given = given[..., :tokens, :]
            previous = model.drafter.from_target(given, inputs.metadata.num_tokens)
        else:
            ids = read_tokens(inputs, state, batch)
        inputs = inputs._replace(token_ids=ids, page_tables=inputs.page_tables[-1:])
        hidden, changes = self._run(model, state, inputs, previous)
        slots = jnp.where(is_live, batch.slots, self.slots)
        changes["draft_hidden"] = state["draft_hidden"].at[slots].set(hidden[places], mode="drop")
        return changes, None


class _DraftStep(_DraftProgram):
    """A program over the sequences that have drafts, at one depth."""

    def inputs(self, size: int) -> tuple[ShapeDtypeStruct]:
        return (ShapeDtypeStruct((), jnp.int32),)

    def _first_rows(
        self, size: int, batch: Batch[jax.Array]
    ) -> tuple[SamplingMetadata[jax.Array], jax.Array, jax.Array]:
        """Their first rows, their slots [size] with padding out of range, and their number."""
        is_first = row_views(batch.rows).depths[1:] == 1
        [places] = jnp.nonzero(is_first, size=size, fill_value=batch.rows.shape[1])
        rows, count = row_views(jnp.take(batch.rows, places, axis=1, fill_value=0)), is_first.sum()
        return rows, jnp.where(jnp.arange(size) < count, rows.slots, self.slots), count


@dataclass(frozen=True, kw_only=True)
class DraftSample(_DraftStep):
    """Draws as the target will: with the request's settings, and the noise of that position."""

    name = "draft_sample"
    sampler: Sampler

    def temporary_bytes(self, model: Decoder, context: BuildContext, platform: Platform) -> float:
        return 4 * model.spec.vocab_size * (platform.logits_copies + 1) * self.buckets[-1]

    def __call__(
        self, size: int, model: Decoder, state: State, batch: Batch[jax.Array], depth: jax.Array
    ) -> tuple[State, jax.Array]:  # [slots, most_drafts]
        (rows, slots, count), drafts = self._first_rows(size, batch), state["drafts"]
        logits = model.drafter.logits(model, state["draft_hidden"][rows.slots], count)
        rows = rows._replace(positions=rows.positions + depth, wants_logprobs=0 * slots)
        vocab = logits.shape[1]
        earlier = jnp.where(jnp.arange(drafts.shape[1])[None] < depth, drafts[rows.slots], vocab)
        masks = jnp.zeros((2, size, ceil_div(vocab, 32)), jnp.uint32)
        tokens, _ = self.sampler.sample(logits, rows, masks, state["seen"], state["bias"], earlier)
        drafts = drafts.at[slots, depth].set(jnp.maximum(tokens, 0), mode="drop")
        return {"drafts": drafts}, drafts


@dataclass(frozen=True, kw_only=True)
class DraftForward(_DraftStep):
    """Runs the drafter on each sequence's latest draft."""

    name, uses_kv_cache = "draft_forward", True
    is_head: bool

    def __call__(
        self, size: int, model: Decoder, state: State, batch: Batch[jax.Array], depth: jax.Array
    ) -> tuple[State, None]:
        rows, slots, count = self._first_rows(size, batch)
        seqs = batch.token_seqs[rows.tokens]
        # A sequence with fewer drafts than the others stays within its own pages.
        positions = jnp.minimum(rows.positions + depth - self.is_head, batch.kv_lens[seqs] - 1)
        positions = jnp.where(slots < self.slots, positions, 0)
        metadata = AttentionMetadata(
            num_seqs=count,
            query_starts=jnp.minimum(jnp.arange(size + 1), count),
            kv_lens=positions + 1,
            page_table=batch.block_tables[-1][seqs, :, 0],
            token_seqs=jnp.arange(size),
            positions=positions,
        )
        inputs = ModelInputs(
            state["drafts"][rows.slots, depth], {}, metadata, (metadata.page_table,)
        )
        previous = state["draft_hidden"][rows.slots] if self.is_head else None
        hidden, changes = self._run(model, state, inputs, previous)
        changes["draft_hidden"] = state["draft_hidden"].at[slots].set(hidden, mode="drop")
        return changes, None
