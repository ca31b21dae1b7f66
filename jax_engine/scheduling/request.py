"""The scheduler's record of a sequence, and the plans that it makes."""

import functools
from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

from jax_engine.sampling_params import SamplingParams


@dataclass(eq=False, slots=True, kw_only=True)
class Request:
    """One sample of one prompt. Only the scheduler writes it, but for the memo at its end."""

    # The prompt, then the output that has been read from the device. The garbage collector would
    # walk every entry of a list, in each request that waits.
    tokens: "array[int]"
    num_prompt_tokens: int
    max_length: int
    params: SamplingParams
    noise_key: tuple[int, int]
    # The positions that have still to report their own result: the log-probability of the next
    # prompt token, or a pooling model's output.
    unscored: range = range(0)
    # Names a prompt with several samples, which share its pages even without prefix caching.
    family: bytes = b""
    cache_salt: str | None = None  # Only requests with the same one share cached pages.
    priority: int = 0  # The lowest goes first.
    place_in_call: int = 0
    pools_all_tokens: bool = False  # Then none can come from the prefix cache.
    second_text: int | None = None  # Where in a pair the tokens of type 1 begin.

    num_computed: int = 0  # Counts the steps in flight too.
    rank: tuple[int, int, int] = (0, 0, 0)  # In the queue: its priority, round and arrival.
    is_paused: bool = False  # While its mask is late.
    needs_loading: bool = False  # Its slot's tables have counted a token that was thrown away.
    is_long: bool = False  # Whether it was past the limits' rope_switch when it was admitted.
    num_cached_tokens: int | None = None  # At its first admission.
    slot: int | None = None  # Its row of the device's state, while it runs.
    pages: "array[int]" = field(default_factory=lambda: array("i"))
    page_hashes: list[bytes] = field(default_factory=list)
    num_published: int = 0  # Pages that have been offered to the prefix cache.
    unread_steps: int = 0
    unread_tokens: int = 0
    packed_settings: bytes = b""  # For the batch.

    @property
    def length(self) -> int:
        return len(self.tokens) + self.unread_tokens


class Chunk(NamedTuple):
    """Positions `start` to `end` of a request. Decoding is a chunk of length 1."""

    request: Request
    slot: int
    start: int
    end: int
    samples: bool  # It reaches the request's end, where a token is drawn or a vector is pooled.
    scored: range
    drafts: tuple[int, ...] = ()  # Guesses for the positions from `end` on, which are computed too.


@dataclass(frozen=True)
class Plan:
    chunks: tuple[Chunk, ...]
    admitted: tuple[Request, ...]  # Those whose slot's tables are loaded in this step.

    @property
    def has_drafts(self) -> bool:
        return any(chunk.drafts for chunk in self.chunks)

    @functools.cached_property
    def sampling(self) -> list[Chunk]:
        return [chunk for chunk in self.chunks if chunk.samples]
