"""Plain attention for one whole sequence, with no pages. Every kernel is tested against it."""

import numpy as np


def attention(
    queries: np.ndarray,  # [tokens, heads, head_dim]
    keys: np.ndarray,  # [tokens, kv_heads, head_dim]
    values: np.ndarray,  # [tokens, kv_heads, value_dim]
    *,
    scale: float,
    window: int,
    soft_cap: float | None,
    causal: bool = True,
    sinks: np.ndarray | None = None,  # [heads]
    by_distance: np.ndarray | None = None,  # [heads, 2 * reach + 1]
) -> np.ndarray:  # [tokens, heads, value_dim] float64
    group = queries.shape[1] // keys.shape[1]
    keys, values = (np.repeat(x.astype(np.float64), group, axis=1) for x in (keys, values))
    scores = scale * np.einsum("qhd,khd->hqk", queries.astype(np.float64), keys, optimize=True)
    if soft_cap is not None:
        scores = soft_cap * np.tanh(scores / soft_cap)
    positions = np.arange(len(queries))
    distance = positions[:, None] - positions
    if by_distance is not None:
        reach = by_distance.shape[1] // 2
        scores += by_distance[:, reach - distance.clip(-reach, reach)]
    scores = np.where((abs(distance) < window) & ((distance >= 0) | (not causal)), scores, -np.inf)
    top = scores.max(axis=-1, keepdims=True)
    weights, sunk = np.exp(scores - top), 0 if sinks is None else np.exp(sinks[:, None, None] - top)
    weights /= weights.sum(axis=-1, keepdims=True) + sunk
    return np.einsum("hqk,khd->qhd", weights, values, optimize=True)
