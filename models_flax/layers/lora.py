"""Slots for LoRA adapters beside a projection. Each request uses one of them, or none."""

from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
from flax import nnx
from numpy.typing import ArrayLike

from jax_engine.models_flax.batch_fields import BatchField
from jax_engine.models_flax.context import LoraConfig, ModelInputs, Scope
from jax_engine.models_flax.params.sharding import Axis
from jax_engine.models_flax.params.weights import Weight
from jax_engine.scheduler.sequence import Chunk


class LoraSlot(BatchField):
    """The slot of a sequence's adapter. The scheduler sorts a step by it, with -1 for none last."""

    name, per = "lora_slot", "sequence"

    def fill(self, chunk: Chunk) -> ArrayLike:
        return -1 if chunk.seq.lora_slot is None else chunk.seq.lora_slot


def tokens_per_slot(inputs: ModelInputs, slots: int) -> jax.Array:  # [slots]
    own = inputs.fields[LoraSlot.name]
    own = jnp.where(jnp.arange(len(own)) < inputs.metadata.num_tokens, own, -1)
    return (own[:, None] == jnp.arange(slots)[None]).sum(0, dtype=jnp.int32)


class Lora(nnx.Module):
    """`B(A(x))` as two grouped matmuls, whose matrices are stacked by layer and then by slot.

    Fused projections have their A matrices end to end. Each one's B is zero but for its own part
    of that result, and has the adapter's scale in it.
    """

    def __init__(
        self, scope: Scope, config: LoraConfig, outputs: Sequence[tuple[str, Axis]], inputs: Axis
    ) -> None:
        scope = replace(scope.for_experts([""] * config.slots, 1), form="plain")
        modules = list(dict.fromkeys(name for name, _ in outputs))
        rank, inner = Axis(config.rank), Axis(len(modules) * config.rank)
        down = tuple(scope.source(f"{name}.lora_A", rank, inputs) for name in modules)
        up = tuple(scope.source(f"{name}.lora_B", axis, inner) for name, axis in outputs)
        weights = (Weight(each, scope.context.matmul) for each in (down, up))
        self.down, self.up = jax.tree.map(lambda x: replace(x, role="adapter"), tuple(weights))

    def __call__(self, x: jax.Array) -> jax.Array:  # [rows, inputs] -> [rows, outputs]
        has_adapter = jnp.arange(len(x))[:, None] < self.down.stack.get_value().counts.sum()
        return jnp.where(has_adapter, self.up.matmul(self.down.matmul(x)), 0)
