"""The filters by sorting, in float64. Every kernel is tested against it."""

import numpy as np


def kept_tokens(
    logits: np.ndarray,  # [vocab]
    min_p: float,
    top_k: int,
    top_p: float,
) -> np.ndarray:  # [vocab] bool
    ranked = np.sort(logits.astype(np.float64))[::-1]
    ranked = ranked[np.exp(ranked - ranked[0]) >= min_p]
    if 0 < top_k < len(ranked):
        ranked = ranked[ranked >= ranked[top_k - 1]]
    if top_p < 1:
        mass = np.cumsum(np.exp(ranked - ranked[0]))
        ranked = ranked[: np.searchsorted(mass, top_p * mass[-1]) + 1]
    return logits >= ranked[-1]
