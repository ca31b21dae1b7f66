"""The host's side of the slot tables: what a request's penalties and biases start from."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, Generic, NamedTuple

import numpy as np

from jax_engine.scheduling.request import Request
from jax_engine.scheduling.runner_interface import Array


class SlotEntries(NamedTuple, Generic[Array]):
    """A piece of one slot's tables, sent sparse. Padding ids lie past the vocabulary."""

    slot: Array  # []
    clear: Array  # []: whether this is the first piece
    default_bias: Array  # []
    ids: Array  # [entries]
    seen: Array  # [entries]
    bias: Array  # [entries]


def slot_entries(
    request: Request, piece_size: int, vocab_size: int
) -> Iterator[SlotEntries[np.ndarray]]:
    """Includes the output so far, so that a preempted request goes on as it would have."""
    params = request.params
    prompt = set(request.tokens[: request.num_prompt_tokens])
    output = Counter(request.tokens[request.num_prompt_tokens :])
    bias = params.logit_bias or {}
    # With allowed ids, every other token keeps the default bias, and nothing else matters for it.
    ids = list(set(params.allowed_token_ids or (*prompt, *output, *bias)))

    def padded(values: list[Any], fill: int, dtype: type) -> np.ndarray:
        return np.array(values + [fill] * (piece_size - len(values)), dtype)

    for start in range(0, len(ids), piece_size):
        piece = ids[start : start + piece_size]
        yield SlotEntries(
            slot=np.array(request.slot, np.int32),
            clear=np.array(start == 0),
            default_bias=np.array(-np.inf if params.allowed_token_ids else 0, np.float32),
            ids=padded(piece, vocab_size, np.int32),
            seen=padded([2 * output[token] + (token in prompt) for token in piece], 0, np.int32),
            bias=padded([bias.get(token, 0) for token in piece], 0, np.float32),
        )
