"""The programs and steps of a model that pools."""

from dataclasses import dataclass
from typing import NoReturn

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct

from jax_engine.models_flax.context import BuildContext
from jax_engine.models_flax.decoder import Decoder
from jax_engine.models_flax.layers.heads import PoolerHead
from jax_engine.models_flax.params.weights import bind
from jax_engine.pallas_kernels.attention.interface import AttentionMetadata
from jax_engine.pallas_kernels.numerics import einsum
from jax_engine.platforms.platform import Platform
from jax_engine.programs.base import SCORE_ROWS, Dispatcher, Program, State, rows_from
from jax_engine.programs.batch import Batch, model_inputs
from jax_engine.programs.forward import Forward
from jax_engine.programs.steps import DeviceStep, ProgramSet, used_rows
from jax_engine.scheduler.runner_interface import Step, StepResult, TokenMask
from jax_engine.scheduler.sequence import SchedulerOutput


@dataclass(frozen=True, kw_only=True)
class Pool(Program):
    """Pools each sequence into one vector, over as many steps as it takes, and projects it."""

    name = "pool"
    pooling: str
    tokens: int
    hidden_size: int

    def state(self) -> dict[str, ShapeDtypeStruct]:
        return {"pooled": ShapeDtypeStruct((self.buckets[-1], self.hidden_size), jnp.float32)}

    def temporary_bytes(self, model: Decoder, context: BuildContext, platform: Platform) -> float:
        return 4 * (2 * self.hidden_size + self.buckets[-1]) * self.tokens

    def __call__(
        self, size: int, head: PoolerHead, state: State, batch: Batch[jax.Array]
    ) -> tuple[State, jax.Array]:  # [size, width], valid for each chunk that ends its sequence
        earlier, metadata = state["pooled"], model_inputs(batch, self.tokens).metadata
        kept, pooled = pool_sequences(self.pooling, state["hidden"], earlier[batch.slots], metadata)
        slots = jnp.where(jnp.arange(size) < batch.num_seqs, batch.slots, size)
        changes = {"pooled": earlier.at[slots].set(kept, mode="drop")}
        return changes, bind(head, 0, batch.num_seqs)(pooled)


class Project(Program):
    """Projects a bucket of single tokens, from `start` on."""

    name = "project"

    def inputs(self, size: int) -> tuple[ShapeDtypeStruct]:
        return (ShapeDtypeStruct((), jnp.int32),)

    def __call__(
        self, size: int, head: PoolerHead, state: State, batch: Batch[jax.Array], start: jax.Array
    ) -> tuple[State, jax.Array]:
        hidden = state["hidden"][rows_from(batch.scored_tokens, start, size)]
        return {}, bind(head, 0, batch.num_scored - start)(hidden)


class PoolingPrograms(ProgramSet):
    """The forward pass, and the head for whole sequences and for single tokens."""

    def __init__(self, forward: Forward, pooling: str) -> None:
        tokens, hidden = forward.buckets[-1], forward.hidden_size
        self.pool = Pool(
            buckets=(forward.slots,), pooling=pooling, tokens=tokens, hidden_size=hidden
        )
        super().__init__(forward, Project(buckets=(min(SCORE_ROWS, tokens),)), self.pool)

    def start(self, runner: Dispatcher, output: SchedulerOutput) -> Step:
        return PoolingStep(runner, self, output)

    def reset(self) -> None:
        pass


class PoolingStep(DeviceStep):
    """It dispatches all its programs at once, because it has no masks to wait for."""

    def __init__(
        self, runner: Dispatcher, programs: PoolingPrograms, output: SchedulerOutput
    ) -> None:
        super().__init__(runner, programs, output)
        self._finish(runner.run(programs.pool.key()))

    def sample(self, masks: dict[int, TokenMask]) -> None:
        pass

    def follow(self, output: SchedulerOutput) -> NoReturn:
        raise AssertionError("a pooling model has no drafts")

    def read(self) -> StepResult:
        faults, token_vectors, vectors = self._fetch()
        vectors = used_rows(vectors, self.output.chunk_counts)
        ended = [index for index, chunk in enumerate(self.output.chunks) if chunk.samples]
        return StepResult(faults, [], None, None, vectors[ended], token_vectors)


def pool_sequences(
    pooling: str,
    hidden: jax.Array,  # [tokens, hidden]
    earlier: jax.Array,  # [seqs, hidden]: what the sequences' earlier chunks left
    metadata: AttentionMetadata,
) -> tuple[jax.Array, jax.Array]:
    """What to keep for the next chunk, and the result if there is none. Both [seqs, hidden]."""
    starts, ends = metadata.query_starts[:-1], metadata.query_starts[1:]
    lengths = metadata.kv_lens[:, None].astype(jnp.float32)
    is_first = (metadata.kv_lens == ends - starts)[:, None]
    if pooling == "LAST":
        return earlier, hidden[ends - 1]
    if pooling == "CLS":
        kept = jnp.where(is_first, hidden[starts], earlier)
        return kept, kept

    is_live = jnp.arange(len(hidden)) < metadata.num_tokens
    seqs = jnp.where(is_live, metadata.token_seqs, len(earlier))
    if pooling == "MAX":
        own = jax.ops.segment_max(hidden, seqs, len(earlier))
        kept = jnp.where(is_first, own, jnp.maximum(own, earlier))
        return kept, kept

    weights = (metadata.positions + 1 if pooling == "WEIGHTED_MEAN" else is_live).astype(
        jnp.float32
    )
    weights = jnp.where(seqs[None] == jnp.arange(len(earlier))[:, None], weights[None], 0)
    # A weight of zero does not hide a NaN. The sequence that has one has already failed.
    sums = einsum("st,th->sh", weights, jnp.where(jnp.isfinite(hidden), hidden, 0))
    kept = sums + jnp.where(is_first, 0, earlier)
    totals = {
        "MEAN": lengths,
        "MEAN_SQRT_LEN": jnp.sqrt(lengths),
        "WEIGHTED_MEAN": lengths * (lengths + 1) / 2,
    }
    return kept, kept / totals[pooling]
