"""The sampler's part of the batch."""

from array import array
from typing import Generic, NamedTuple

import numpy as np

from jax_engine.sampling_params import SamplingParams
from jax_engine.scheduler.runner_interface import Array
from jax_engine.scheduler.sequence import Sequence


class SamplingMetadata(NamedTuple, Generic[Array]):
    """The positions at which a token is drawn. Each array is [rows], and padding rows are zero."""

    tokens: Array  # Where in the step's tokens its hidden state is.
    positions: Array
    depths: Array  # How many drafts it follows. A sequence's rows are together.
    slots: Array
    key_high: Array
    key_low: Array
    uses_slot_tables: Array
    wants_logprobs: Array
    top_k: Array
    top_p: Array
    min_p: Array
    temperature: Array
    repetition_penalty: Array
    frequency_penalty: Array
    presence_penalty: Array


NUM_SETTINGS = len(SamplingMetadata._fields) - SamplingMetadata._fields.index("key_high")
_FLOAT_FIELDS = SamplingMetadata._fields[SamplingMetadata._fields.index("top_p") :]


def uses_slot_tables(params: SamplingParams) -> bool:
    penalizes = (
        params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty
    )
    return bool(penalizes or params.logit_bias or params.allowed_token_ids)


def row_views(table: Array) -> SamplingMetadata[Array]:
    """Names the fields of `table` [fields of SamplingMetadata, rows]."""
    fields = zip(SamplingMetadata._fields, table, strict=True)
    return SamplingMetadata(
        *(row.view(np.float32) if name in _FLOAT_FIELDS else row for name, row in fields)
    )


def settings_of(seq: Sequence) -> np.ndarray:  # [NUM_SETTINGS]
    """The last fields of its rows, which never change."""
    params = seq.params
    flags = uses_slot_tables(params), params.logprobs is not None
    integers = array("i", [*seq.noise_key, *flags, params.top_k])
    floats = array("f", [getattr(params, name) for name in _FLOAT_FIELDS])
    return np.frombuffer(integers.tobytes() + floats.tobytes(), np.int32)
