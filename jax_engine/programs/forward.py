from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct

from jax_engine.models_flax.backbone import Backbone
from jax_engine.models_flax.batch_fields import BatchField
from jax_engine.models_flax.context import BuildContext, ModelInputs
from jax_engine.models_flax.decoder import Decoder
from jax_engine.models_flax.layers.base import StepSize
from jax_engine.models_flax.layers.lora import LoraSlot
from jax_engine.models_flax.temporaries import forward_bytes
from jax_engine.platforms.platform import Platform
from jax_engine.programs.base import Program, State
from jax_engine.programs.batch import Batch, model_inputs
from jax_engine.sampling.metadata import row_views
from jax_engine.scheduler.images import rope_shift
from jax_engine.scheduler.runner_interface import NO_FAULT, UNTRACED_FAULT
from jax_engine.scheduler.sequence import UNREAD_TOKEN, Chunk


class RopeShift(BatchField):
    """What M-RoPE adds to the positions of a chunk of text, for the images before it."""

    name, per = "rope_shift", "sequence"

    def fill(self, chunk: Chunk) -> int:
        return rope_shift(chunk.seq.images, chunk.start)


@dataclass(frozen=True, kw_only=True)
class Forward(Program):
    """Runs the model, leaves its hidden states for the heads, and returns each sequence's fault."""

    name, returns_batch, uses_kv_cache = "forward", True, True
    slots: int
    hidden_size: int
    debug_nans: bool
    most_drafts: int = 0
    taps: tuple[int, ...] = ()  # The layers whose inputs it also leaves.
    has_adapters: bool = False
    has_mrope: bool = False
    skips_unread: bool = False  # Only the sampler and the scores read hidden states, and not all.

    @property
    def batch_fields(self) -> tuple[BatchField, ...]:
        return (*[LoraSlot()] * self.has_adapters, *[RopeShift()] * self.has_mrope)

    def weights(self, model: Decoder) -> Decoder:
        return model

    def state(self) -> dict[str, ShapeDtypeStruct]:
        tokens = self.buckets[-1]
        arrays = {
            "hidden": ShapeDtypeStruct((tokens, self.hidden_size), jnp.float32),
            "last_tokens": ShapeDtypeStruct((self.slots,), jnp.int32),
        }
        if self.most_drafts:
            arrays["token_ids"] = ShapeDtypeStruct((tokens,), jnp.int32)
            arrays["drafts"] = ShapeDtypeStruct((self.slots, self.most_drafts), jnp.int32)
        if self.taps:
            shape = len(self.taps), tokens, self.hidden_size
            arrays["taps"] = ShapeDtypeStruct(shape, jnp.float32)
        return arrays

    def temporary_bytes(self, model: Decoder, context: BuildContext, platform: Platform) -> float:
        taps = 4 * (len(self.taps) + 1) * self.buckets[-1] * self.hidden_size * bool(self.taps)
        return pass_bytes(model, context, platform, self.buckets[-1], self.slots) + taps

    def __call__(
        self, tokens: int, model: Decoder, state: State, batch: Batch[jax.Array], *_: jax.Array
    ) -> tuple[State, jax.Array]:  # [slots]
        inputs = model_inputs(batch, tokens)
        if self.has_mrope:
            shifted = inputs.metadata.positions + inputs.fields[RopeShift.name]
            inputs = inputs._replace(rope_positions=shifted)
        return self._run(model, state, batch, inputs)

    def _run(
        self, model: Decoder, state: State, batch: Batch[jax.Array], inputs: ModelInputs
    ) -> tuple[State, jax.Array]:
        tokens = len(inputs.token_ids)
        ids, seqs = read_tokens(inputs, state, batch), inputs.metadata.token_seqs
        caches = state["kv_caches"]
        if self.skips_unread and tokens > 1:
            inputs = inputs._replace(num_read=_num_read(batch))
        out = model(
            inputs._replace(token_ids=ids), caches, trace_nans=self.debug_nans, taps=self.taps
        )

        is_live, sound = jnp.arange(tokens) < inputs.metadata.num_tokens, jnp.iinfo(jnp.int32).max
        is_faulty = ~jnp.isfinite(out.hidden).all(axis=-1) & is_live
        stages = jnp.where(
            is_faulty, out.finite_stages if self.debug_nans else UNTRACED_FAULT, sound
        )
        faults = jnp.full_like(batch.kv_lens, sound).at[seqs].min(stages)
        changes = {
            "kv_caches": out.kv_caches,
            "hidden": state["hidden"].at[:tokens].set(out.hidden),
        }
        if self.most_drafts:
            changes["token_ids"] = state["token_ids"].at[:tokens].set(ids)
        if self.taps:
            changes["taps"] = state["taps"].at[:, :tokens].set(out.taps)
        return changes, jnp.where(faults == sound, NO_FAULT, faults)


def _num_read(batch: Batch[jax.Array]) -> jax.Array:
    """Up to the last token that is sampled from or scored."""
    lists = (row_views(batch.rows).tokens, batch.num_rows), (batch.scored_tokens, batch.num_scored)
    return jnp.maximum(*(jnp.where(count > 0, each[count - 1] + 1, 0) for each, count in lists))


def read_tokens(inputs: ModelInputs, state: State, batch: Batch[jax.Array]) -> jax.Array:
    """The step's token ids [tokens], with those that only the device knows."""
    ids, slots = inputs.token_ids, batch.slots[inputs.metadata.token_seqs]
    known = jnp.where(ids == UNREAD_TOKEN, state["last_tokens"][slots], ids)
    if "drafts" not in state:
        return known
    return jnp.where(ids < UNREAD_TOKEN, state["drafts"][slots, UNREAD_TOKEN - 1 - ids], known)


def pass_bytes(
    model: Backbone, context: BuildContext, platform: Platform, tokens: int, seqs: int
) -> float:
    """The temporaries of a pass through its layers."""
    is_float32 = context.matmul.dtype == jnp.float32
    copies = platform.float32_activation_copies if is_float32 else platform.activation_copies
    return forward_bytes(model, context, StepSize(tokens, seqs, copies)) + platform.workspace_bytes
