"""The host's side of the slot tables: what a request's penalties and biases start from."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from jax_engine.device.step import SlotEntries
from jax_engine.scheduling.request import Request


def slot_entries(request: Request, piece_size: int, vocab_size: int) -> Iterator[SlotEntries]:
    """Includes the output so far, so that a preempted request goes on as it would have."""
    params = request.params
    prompt = set(request.tokens[: request.num_prompt_tokens])
    output = Counter(request.tokens[request.num_prompt_tokens :])
    bias = params.logit_bias or {}
    # With allowed ids, every other token keeps the default bias, and nothing else matters for it.
    ids = list(set(params.allowed_token_ids or (*prompt, *output, *bias)))

    def padded(values: list[Any], fill: int, dtype: type) -> Any:
        return np.array(values + [fill] * (piece_size - len(values)), dtype)

    for start in range(0, len(ids), piece_size):
        piece = ids[start : start + piece_size]
        scalars: list[Any] = [
            np.int32(request.slot),
            np.bool(start == 0),
            np.float32(-np.inf if params.allowed_token_ids else 0),
        ]
        yield SlotEntries(
            *scalars,
            padded(piece, vocab_size, np.int32),
            padded([2 * output[token] + (token in prompt) for token in piece], 0, np.int32),
            padded([bias.get(token, 0) for token in piece], 0, np.float32),
        )
