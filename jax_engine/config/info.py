"""What an engine tells of itself and of its model."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True, kw_only=True)
class EngineInfo:
    """What the engine settled on."""

    device: str
    num_devices: int
    dtype: str
    attention_kernel: str
    matmul_kernel: str
    block_size: int
    max_num_seqs: int
    max_num_batched_tokens: int
    vocab_size: int
    data_parallel_size: int = 1  # The two limits above are for each replica.
    max_loras: int = 0  # Without enable_lora, none.

    @property
    def max_running_seqs(self) -> int:
        return self.data_parallel_size * self.max_num_seqs


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """What the model's files say."""

    config: dict[str, Any]  # config.json, after hf_overrides.
    eos_token_ids: tuple[int, ...]
    tokenizer_files: dict[str, Path]  # By name, with the configs. Empty without a tokenizer.


@dataclass(frozen=True, kw_only=True)
class EngineStats:
    """The load at one moment. Each of a request's `n` samples is a sequence."""

    running: int
    waiting: int
    used_pages: int  # Those that only the prefix cache keeps count as free.
    total_pages: int
    preemptions: int
    waiting_tokens: int = 0  # Of the waiting prompts, without what was cached when they came.
    # Of the sequences that have ended: their total wait for a first step, and how many waited up
    # to each number of seconds and longer than the one before.
    queue_seconds: float = 0
    queue_time_counts: dict[float, int] = field(default_factory=dict)
    # Of speculative decoding: the times that a sequence had drafts, how many it had in all, and how
    # many were accepted at each position.
    drafts: int = 0
    draft_tokens: int = 0
    accepted_tokens: tuple[int, ...] = ()
