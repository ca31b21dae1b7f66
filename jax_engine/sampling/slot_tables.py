"""The host's side of the slot tables: what a request's penalties and biases start from."""

import weakref
from collections.abc import Iterator
from typing import Any, Generic, NamedTuple

import numpy as np

from jax_engine.sampling_params import SamplingParams
from jax_engine.scheduler.runner_interface import Array
from jax_engine.scheduler.sequence import Sequence

NO_SLOT = -1


class SlotEntries(NamedTuple, Generic[Array]):
    """A piece of one slot's tables, sent sparse. Padding ids lie past the vocabulary."""

    slot: Array  # []: counted through all the replicas
    clear: Array  # []: whether this is the first piece
    bias_source: Array  # []: the slot whose biases it starts from, or NO_SLOT
    default_bias: Array  # []: what it starts from otherwise
    seen_ids: Array  # [entries]
    seen: Array  # [entries]
    bias_ids: Array  # [entries]
    bias: Array  # [entries]


class SlotLoader:
    """A request's biases are sent once. Its other samples copy them on the device."""

    def __init__(self, piece_size: int, vocab_size: int, *, first_slot: int = 0) -> None:
        self._piece_size, self._vocab_size, self._first_slot = piece_size, vocab_size, first_slot
        self._biases: dict[int, weakref.ref[SamplingParams]] = {}  # Whose each slot holds.

    def forget(self) -> None:
        self._biases.clear()

    def entries(self, seq: Sequence) -> Iterator[SlotEntries[np.ndarray]]:
        """Includes the output so far, so that a preempted request goes on as it would have."""
        assert seq.slot is not None
        params, size = seq.params, self._piece_size
        source = next((slot for slot, held in self._biases.items() if held() is params), NO_SLOT)
        self._biases[seq.slot] = weakref.ref(params)

        tokens = np.array(seq.tokens, np.int32)
        seen_ids, places = np.unique(tokens, return_inverse=True)
        seen = 2 * np.bincount(places[seq.num_prompt_tokens :], minlength=len(seen_ids))
        seen[np.unique(places[: seq.num_prompt_tokens])] += 1
        # With allowed ids, every other token keeps the default bias.
        biases = params.logit_bias or {}
        bias_ids = list(params.allowed_token_ids or biases) if source == NO_SLOT else []
        bias = [biases.get(token, 0) for token in bias_ids]

        def piece(values: Any, start: int, fill: int, dtype: type) -> np.ndarray:
            own: np.ndarray = np.asarray(values[start : start + size], dtype)
            return np.pad(own, (0, size - len(own)), constant_values=fill)

        for start in range(0, max(len(seen_ids), len(bias_ids)), size):
            yield SlotEntries(
                slot=np.array(self._first_slot + seq.slot, np.int32),
                clear=np.array(start == 0),
                bias_source=np.array(source, np.int32),
                default_bias=np.array(-np.inf if params.allowed_token_ids else 0, np.float32),
                seen_ids=piece(seen_ids, start, self._vocab_size, np.int32),
                seen=piece(seen, start, 0, np.int32),
                bias_ids=piece(bias_ids, start, self._vocab_size, np.int32),
                bias=piece(bias, start, 0, np.float32),
            )
