"""What a request returns. The shapes are vLLM's."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from jax_engine.utils.display import Tabular

if TYPE_CHECKING:
    import numpy as np

_SHOWN_VALUES = 6


@dataclass
class Logprob:
    """A token's log-probability and rank at one position."""

    logprob: float
    rank: int  # 1 for the likeliest token.
    decoded_token: str | None


@dataclass(kw_only=True)
class CompletionOutput(Tabular):
    """One of a request's `n` samples."""

    index: int
    text: str
    token_ids: list[int]
    logprobs: list[dict[int, Logprob]] | None
    cumulative_logprob: float | None
    finish_reason: str | None  # "stop", "length", "abort" or "error"; None until it ends.
    stop_reason: int | str | None  # The stop string or stop token id; None for end-of-text.
    error: str | None  # The cause, when finish_reason is "error".

    def _rows(self) -> list[dict[str, object]]:
        end = self.finish_reason if self.error is None else f"error: {self.error}"
        return [{"output": self.text or self.token_ids, "tokens": len(self.token_ids), "end": end}]


@dataclass(kw_only=True)
class RequestOutput(Tabular):
    """The output of one generation request."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None  # None for the first token.
    num_cached_tokens: int
    outputs: list[CompletionOutput]
    finished: bool

    def _rows(self) -> list[dict[str, object]]:
        first, *others = [row for output in self.outputs for row in output._rows()] or [{}]
        return [{"prompt": self.prompt or self.prompt_token_ids, **first}, *others]


@dataclass(eq=False)
class PoolingOutput:
    """An embedding, class probabilities, a score or rewards."""

    data: "np.ndarray"  # float32: [width] for a whole text, or [tokens, width].

    @property
    def embedding(self) -> list[float]:
        return self.data.tolist()

    @property
    def probs(self) -> list[float]:
        return self.data.tolist()

    @property
    def score(self) -> float:
        return self.data.item()


@dataclass(eq=False, kw_only=True)
class PoolingRequestOutput(Tabular):
    """The output of one pooling request."""

    request_id: str
    prompt_token_ids: list[int]
    num_cached_tokens: int
    outputs: PoolingOutput
    finished: bool
    error: str | None  # If the request failed, the cause. Its data is then NaN.

    def _rows(self) -> list[dict[str, object]]:
        data = self.outputs.data
        values = " ".join(f"{value:.4g}" for value in data.flat[:_SHOWN_VALUES])
        values += " ..." * (data.size > _SHOWN_VALUES)
        shown = values if self.error is None else f"error: {self.error}"
        return [{"tokens": len(self.prompt_token_ids), "shape": list(data.shape), "data": shown}]


@dataclass(eq=False, kw_only=True)
class ForwardOutput(Tabular):
    """A prompt's arrays, in float32, with a row for each of its positions from `start` on."""

    request_id: str
    prompt_token_ids: list[int]
    num_cached_tokens: int
    logprobs: "np.ndarray"  # [positions - 1]: of the token after each
    logits: "np.ndarray | None"  # [positions, vocab]
    hidden_states: "dict[int, np.ndarray]"  # [positions, hidden], by layer
    finished: bool
    error: str | None  # If the request failed, the cause. Its arrays are then NaN.

    def _rows(self) -> list[dict[str, object]]:
        total = f"{self.logprobs.sum():.4g}" if self.error is None else f"error: {self.error}"
        return [{"tokens": len(self.prompt_token_ids), "log-probability": total}]
