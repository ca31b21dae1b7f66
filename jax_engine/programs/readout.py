"""Brings the logits and hidden states of prompt tokens to the host."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct

from jax_engine.models_flax.context import BuildContext
from jax_engine.models_flax.decoder import Decoder
from jax_engine.models_flax.layers.heads import LMHead
from jax_engine.models_flax.params.weights import bind
from jax_engine.platforms.platform import Platform
from jax_engine.programs.base import Dispatcher, State, rows_from
from jax_engine.programs.batch import Batch
from jax_engine.programs.sampling import AfterForward
from jax_engine.scheduler.sequence import PromptArrays, SchedulerOutput

READOUT_ROWS = 16


@dataclass(frozen=True, kw_only=True)
class Readout(AfterForward):
    """For a bucket of the scored tokens, from `start` on."""

    name = "readout"

    def inputs(self, size: int) -> tuple[ShapeDtypeStruct]:
        return (ShapeDtypeStruct((), jnp.int32),)

    def temporary_bytes(self, model: Decoder, context: BuildContext, platform: Platform) -> float:
        return self.buckets[-1] * 4 * (2 + context.dp_size) * model.spec.vocab_size

    def __call__(
        self, size: int, head: LMHead, state: State, batch: Batch[jax.Array], start: jax.Array
    ) -> tuple[State, tuple[jax.Array, jax.Array]]:  # [size, vocab] and [size, taps + 1, hidden]
        tokens = rows_from(batch.scored_tokens, start, size)
        hidden = [each[tokens] for each in (*state.get("taps", ()), state["hidden"])]
        logits = bind(head, 0, batch.num_scored - start)(hidden[-1])
        return {}, (logits, jnp.stack(hidden, axis=1))

    def fill_arrays(self, runner: Dispatcher, output: SchedulerOutput) -> None:
        """It waits for each piece, so that the device holds no more than one."""
        size, pieces = self.buckets[-1], dict[int, list[tuple[int, int, PromptArrays]]]()
        for replica, part in enumerate(output.by_replica):
            scored = ((chunk.seq, position) for chunk in part.others for position in chunk.scored)
            for number, (seq, position) in enumerate(scored):
                if seq.arrays is not None:
                    row, place = replica * size + number % size, position - seq.arrays.start
                    pieces.setdefault(number - number % size, []).append((row, place, seq.arrays))
        for start, rows in pieces.items():
            results = runner.run(self.key(), np.int32(start))
            wants_logits = any(arrays.logits is not None for _, _, arrays in rows)
            logits = np.asarray(results[0]) if wants_logits else None
            hidden = np.asarray(results[1])
            for row, place, arrays in rows:
                if logits is not None and arrays.logits is not None:
                    arrays.logits[place] = logits[row]
                for tap, own in arrays.hidden.items():
                    own[place] = hidden[row, tap]
