"""A draft is accepted if it is the token that is drawn at its position.

The noise depends only on the position, so a sequence's tokens are the same as without drafts.
"""

import jax
import jax.numpy as jnp

from jax_engine.sampling.metadata import SamplingMetadata
from jax_engine.scheduler.runner_interface import REJECTED


def earlier_drafts(
    token_ids: jax.Array,  # [tokens]: the step's
    rows: SamplingMetadata[jax.Array],
    most: int,
    padding: int,
) -> jax.Array:  # [rows, most]
    back = jnp.arange(most)[None]
    return jnp.where(back < rows.depths[:, None], token_ids[rows.tokens[:, None] - back], padding)


def verify(
    drawn: jax.Array,  # [rows]
    token_ids: jax.Array,  # [tokens]
    rows: SamplingMetadata[jax.Array],
) -> tuple[jax.Array, jax.Array]:  # [rows] each
    """The tokens, with REJECTED after a wrong draft, and whether each is its sequence's last.

    A later row with no token is rejected too. The next step then meets it as a first row.
    """
    follows_draft = rows.depths > 0
    is_wrong = follows_draft & ((jnp.roll(drawn, 1) != token_ids[rows.tokens]) | (drawn < 0))
    wrong_so_far = jnp.cumsum(is_wrong)
    is_kept = wrong_so_far == wrong_so_far[jnp.arange(len(drawn)) - rows.depths]
    is_last = is_kept & ~jnp.roll(is_kept & follows_draft, -1)
    return jnp.where(is_kept, drawn, REJECTED), is_last
