import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jax_engine.pallas_kernels.cutoff.interface import CutoffKernel
from jax_engine.sampling.draw import draw, largest, likeliest
from jax_engine.sampling.metadata import SamplingMetadata
from jax_engine.scheduler.runner_interface import NO_TOKEN_ALLOWED, NON_FINITE_LOGITS, TokenScores

Sampled = tuple[jax.Array, TokenScores[jax.Array]]


@dataclass(frozen=True, kw_only=True)
class Sampler:
    """From logits to tokens. Every setting is an array, so any mix of requests shares a program."""

    logprobs_mode: str
    max_logprobs: int
    cutoff: CutoffKernel
    rows_at_once: int | None  # None takes them all.
    # Whether a stage that no row needs is skipped. On an accelerator each conditional would cost
    # more than the stage: it keeps the stages from fusing, and a GPU has to ask its host.
    skips_stages: bool

    def sample(
        self,
        logits: jax.Array,  # [rows, vocab]
        rows: SamplingMetadata[jax.Array],
        masks: jax.Array,  # [2, rows, ceil(vocab / 32)]: the grammar's bits, then the bans'
        seen: jax.Array,  # [slots, vocab]
        bias: jax.Array,  # [slots, vocab]
        drafts: jax.Array | None = None,  # [rows, most]: before each row, padded with `vocab`
    ) -> Sampled:
        """Returns each row's token, or a negative code for why it has none, and the scores."""
        size = math.gcd(len(logits), self.rows_at_once or 0)
        if size == len(logits):
            return self._sample_block(logits, rows, masks, seen, bias, drafts)
        by_row = (logits, rows, masks.swapaxes(0, 1), drafts)
        blocks = jax.tree.map(lambda array: array.reshape(-1, size, *array.shape[1:]), by_row)

        def sample_block(block: tuple[Any, ...]) -> Sampled:
            logits, rows, masks, drafts = block
            return self._sample_block(logits, rows, masks.swapaxes(0, 1), seen, bias, drafts)

        results = jax.lax.map(sample_block, blocks)
        return jax.tree.map(lambda array: array.reshape(len(logits), *array.shape[2:]), results)

    def _sample_block(
        self,
        logits: jax.Array,
        rows: SamplingMetadata[jax.Array],
        masks: jax.Array,
        seen: jax.Array,
        bias: jax.Array,
        drafts: jax.Array | None,
    ) -> Sampled:
        is_finite = jnp.isfinite(logits).all(axis=-1)
        raw = self._apply_if(masks[0], lambda x: _mask(x, masks[0]), logits)
        adjusted = self._apply_if(masks[1], lambda x: _mask(x, masks[1]), raw)
        adjusted = self._apply_if(
            rows.uses_slot_tables, lambda x: _adjust(x, rows, seen, bias, drafts), adjusted
        )
        top = adjusted.max(axis=-1)

        def random(logits: jax.Array) -> tuple[jax.Array, jax.Array]:
            is_greedy = rows.temperature == 0
            temperature = jnp.where(is_greedy, 1, rows.temperature)[:, None]
            scaled = logits / temperature
            top_p = jnp.where(is_greedy, 1, rows.top_p)  # Padding rows are greedy, with 0 here.
            floor = self.cutoff(scaled, rows.min_p, rows.top_k, top_p)
            kept = jnp.where(scaled >= floor[:, None], scaled, -jnp.inf)
            return kept, draw(kept, rows.key_high, rows.key_low, rows.positions, is_greedy)

        def greedy(logits: jax.Array) -> tuple[jax.Array, jax.Array]:
            return logits, likeliest(logits)

        if self.skips_stages:
            processed, tokens = jax.lax.cond(rows.temperature.any(), random, greedy, adjusted)
        else:
            processed, tokens = random(adjusted)

        def score() -> TokenScores[jax.Array]:
            if self.logprobs_mode.startswith("processed"):
                return self.score(processed, tokens)
            # Masking again, and only if scores are wanted, spares a copy of the logits.
            return self.score(raw if self.skips_stages else _mask(logits, masks[0]), tokens)

        unwanted = jax.tree.map(jnp.zeros_like, jax.eval_shape(score))
        scores = jax.lax.cond(rows.wants_logprobs.any(), score, lambda: unwanted)
        tokens = jnp.where(top == -jnp.inf, NO_TOKEN_ALLOWED, tokens)
        return jnp.where(is_finite & (top < jnp.inf), tokens, NON_FINITE_LOGITS), scores

    def score(
        self,
        logits: jax.Array,  # [rows, vocab]
        chosen_ids: jax.Array,  # [rows]
    ) -> TokenScores[jax.Array]:
        chosen = jnp.take_along_axis(logits, chosen_ids[:, None], axis=-1)
        ranks = 1 + (logits > chosen).sum(axis=-1, dtype=jnp.int32)
        top, top_ids = (jax.lax.top_k if self.skips_stages else largest)(logits, self.max_logprobs)
        if self.logprobs_mode.endswith("logprobs"):
            normalizer = jax.nn.logsumexp(logits, axis=-1, keepdims=True)
            chosen, top = chosen - normalizer, top - normalizer
        return TokenScores(chosen[:, 0], ranks, top_ids, top)

    def _apply_if(
        self, needed: jax.Array, stage: Callable[[jax.Array], jax.Array], logits: jax.Array
    ) -> jax.Array:
        if not self.skips_stages:
            return stage(logits)
        return jax.lax.cond(needed.any(), stage, lambda unchanged: unchanged, logits)


def _mask(
    logits: jax.Array,  # [rows, vocab]
    words: jax.Array,  # [rows, ceil(vocab / 32)]
) -> jax.Array:
    bits = words[:, :, None] >> jnp.arange(32, dtype=jnp.uint32).reshape(1, 1, 32) & 1
    return jnp.where(bits.reshape(len(logits), -1)[:, : logits.shape[1]], -jnp.inf, logits)


def _adjust(
    logits: jax.Array,
    rows: SamplingMetadata[jax.Array],
    seen: jax.Array,
    bias: jax.Array,
    drafts: jax.Array | None,
) -> jax.Array:
    """Applies allowed ids and the logit bias, then the three penalties."""
    # Rows that have no use for the tables all read the same one, which then stays in a cache.
    slots = jnp.where(rows.uses_slot_tables, rows.slots, 0)
    seen = seen[slots]
    if drafts is not None:
        seen = seen.at[jnp.arange(len(seen))[:, None], drafts].add(2, mode="drop")
    repetition = rows.repetition_penalty[:, None]
    x = logits + bias[slots]
    x = jnp.where(seen > 0, jnp.where(x > 0, x / repetition, x * repetition), x)
    counts = (seen >> 1).astype(jnp.float32)
    x -= rows.frequency_penalty[:, None] * counts
    x -= rows.presence_penalty[:, None] * jnp.minimum(counts, 1)
    # The other rows' slots hold whatever an earlier request left.
    return jnp.where(rows.uses_slot_tables[:, None], x, logits)
