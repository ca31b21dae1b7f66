"""Gated DeltaNet for one whole sequence, token by token. Every kernel is tested against it."""

import numpy as np


def delta_net(
    mixed: np.ndarray,  # [tokens, key_heads, 2 * key_dim + group * value_dim]
    conv: np.ndarray,  # [conv_width, key_heads, channels]
    log_decay: np.ndarray,  # [tokens, key_heads, group]
    beta: np.ndarray,  # [tokens, key_heads, group]
    key_dim: int,
) -> np.ndarray:  # [tokens, key_heads, group, value_dim] float64
    padded = np.pad(mixed.astype(np.float64), [(len(conv) - 1, 0), (0, 0), (0, 0)])
    x = sum(padded[tap : tap + len(mixed)] * weights for tap, weights in enumerate(conv))
    queries, keys, values = np.split(x / (1 + np.exp(-x)), [key_dim, 2 * key_dim], axis=-1)
    queries, keys = (a / np.sqrt((a * a).sum(-1, keepdims=True) + 1e-6) for a in (queries, keys))
    values = values.reshape(*beta.shape, -1)
    state, out = np.zeros((*beta.shape[1:], key_dim, values.shape[-1])), np.empty_like(values)
    for t in range(len(mixed)):
        state *= np.exp(log_decay[t])[..., None, None]
        update = beta[t][..., None] * (values[t] - np.einsum("hgkv,hk->hgv", state, keys[t]))
        state += np.einsum("hk,hgv->hgkv", keys[t], update)
        out[t] = np.einsum("hgkv,hk->hgv", state, queries[t]) / np.sqrt(key_dim)
    return out
