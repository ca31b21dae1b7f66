from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct

from jax_engine.models_flax.context import BuildContext
from jax_engine.models_flax.decoder import Decoder
from jax_engine.models_flax.layers.base import StepSize
from jax_engine.models_flax.temporaries import forward_bytes
from jax_engine.platforms.platform import Platform
from jax_engine.programs.base import Program, State
from jax_engine.programs.batch import UNREAD_TOKEN, Batch, model_inputs
from jax_engine.scheduler.runner_interface import NO_FAULT, UNTRACED_FAULT


@dataclass(frozen=True, kw_only=True)
class Forward(Program):
    """Runs the model, leaves its hidden states for the heads, and returns each sequence's fault."""

    name, returns_batch, uses_kv_cache = "forward", True, True
    slots: int
    hidden_size: int
    debug_nans: bool

    def weights(self, model: Decoder) -> Decoder:
        return model

    def state(self) -> dict[str, ShapeDtypeStruct]:
        return {
            "hidden": ShapeDtypeStruct((self.buckets[-1], self.hidden_size), jnp.float32),
            "last_tokens": ShapeDtypeStruct((self.slots,), jnp.int32),
        }

    def temporary_bytes(self, model: Decoder, context: BuildContext, platform: Platform) -> float:
        is_float32 = context.matmul.dtype == jnp.float32
        copies = platform.float32_activation_copies if is_float32 else platform.activation_copies
        step = StepSize(self.buckets[-1], self.slots, copies)
        return forward_bytes(model, context, step) + platform.workspace_bytes

    def __call__(
        self, tokens: int, model: Decoder, state: State, batch: Batch[jax.Array]
    ) -> tuple[State, jax.Array]:  # [slots]
        inputs = model_inputs(batch, tokens)
        ids, seqs = inputs.token_ids, inputs.metadata.token_seqs
        ids = jnp.where(ids == UNREAD_TOKEN, state["last_tokens"][batch.slots[seqs]], ids)
        out = model(inputs._replace(token_ids=ids), state["kv_caches"], trace_nans=self.debug_nans)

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
        return changes, jnp.where(faults == sound, NO_FAULT, faults)
