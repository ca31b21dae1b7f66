"""Plain attention for one whole sequence, with no pages. Every kernel is tested against it."""

import numpy as np


def attention(
    queries: np.ndarray,  # [tokens, kv_heads * group, head_dim]
    keys: np.ndarray,  # [tokens, kv_heads, head_dim]
    values: np.ndarray,  # [tokens, kv_heads, head_dim]
    *,
    scale: float,
    window: int,
    soft_cap: float | None,
    causal: bool = True,
) -> np.ndarray:  # [tokens, kv_heads * group, head_dim] float64
    group = queries.shape[1] // keys.shape[1]
    keys, values = (np.repeat(x.astype(np.float64), group, axis=1) for x in (keys, values))
    scores = scale * np.einsum("qhd,khd->hqk", queries.astype(np.float64), keys, optimize=True)
    if soft_cap is not None:
        scores = soft_cap * np.tanh(scores / soft_cap)
    positions = np.arange(len(queries))
    distance = (positions[:, None] if causal else positions[-1]) - positions
    scores = np.where((distance >= 0) & (distance < window), scores, -np.inf)
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    weights /= weights.sum(axis=-1, keepdims=True)
    return np.einsum("hqk,khd->qhd", weights, values, optimize=True)
