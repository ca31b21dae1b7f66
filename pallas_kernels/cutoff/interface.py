"""What a cutoff kernel provides."""

from typing import Protocol

import jax


class CutoffKernel(Protocol):
    """Min-p, top-k and top-p filtering, as a threshold on the logits."""

    def __call__(
        self,
        logits: jax.Array,  # [rows, vocab] float32
        min_p: jax.Array,  # [rows]: off at 0
        top_k: jax.Array,  # [rows]: off at 0 or less; at most vocab
        top_p: jax.Array,  # [rows]: off at 1
    ) -> jax.Array:  # [rows]
        """A floor for each row: the tokens whose logits reach it are kept.

        The filters apply in the order of the arguments, each to what the earlier ones left. Tokens
        with equal logits are kept or dropped together, and the likeliest are always kept.
        """
