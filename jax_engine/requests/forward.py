"""A request for a prompt's log-probabilities, logits and hidden states, as arrays."""

import itertools
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from jax_engine.errors import InvalidInputError
from jax_engine.inputs.prompt_types import EncodedPrompt
from jax_engine.outputs import ForwardOutput
from jax_engine.sampling_params import SamplingParams
from jax_engine.scheduler.runner_interface import StepResult
from jax_engine.scheduler.sequence import PackedAdapter, PromptArrays, Sequence
from jax_engine.utils import checks

_GREEDY = SamplingParams(temperature=0)


@dataclass(eq=False, kw_only=True)
class ForwardRequest:
    """It has one sequence, so it is also its own `SequenceOutput`."""

    request_id: str
    seq: Sequence
    start: int
    layers: dict[int, int]  # By the caller's number for each, its place in the sequence's arrays.

    finish_reason: str | None = None
    constraints: None = None
    _logprobs: list[np.ndarray] = field(default_factory=list)
    _error: str | None = None

    @property
    def completions(self) -> list["ForwardRequest"]:
        return [self]

    def receive(self, _: object, result: StepResult, rows: range, scored: range) -> None:
        if scored and result.prompt_logprobs is not None:
            self._logprobs.append(result.prompt_logprobs.chosen[scored.start : scored.stop].copy())
        if rows:
            self.finish_reason = "stop"

    def fail(self, cause: str) -> None:
        self.finish_reason, self._error = "error", cause

    def abort(self) -> None:
        self.fail("the request was aborted")

    def take_output(self, _: Iterable[object], *, finished: bool) -> ForwardOutput:
        seq, arrays = self.seq, self.seq.arrays or PromptArrays(self.start, None, {})
        if self._error is None:
            logprobs = np.concatenate(self._logprobs)[:-1]  # No token follows the last.
        else:
            logprobs = np.full(seq.num_prompt_tokens - self.start - 1, np.nan, np.float32)
            for each in (arrays.logits, *arrays.hidden.values()):
                if each is not None:
                    each.fill(np.nan)
        return ForwardOutput(
            request_id=self.request_id,
            prompt_token_ids=seq.tokens[: seq.num_prompt_tokens].tolist(),
            num_cached_tokens=seq.num_cached_tokens or 0,
            logprobs=logprobs,
            logits=arrays.logits,
            hidden_states={name: arrays.hidden[place] for name, place in self.layers.items()},
            finished=finished,
            error=self._error,
        )


class ForwardFactory:
    """Checks the arguments of `LLM.forward` against the model, and creates its requests."""

    def __init__(self, vocab_size: int, hidden_size: int, layers: tuple[int, ...]) -> None:
        """`layers` are those whose hidden states a step keeps. The last is the final one."""
        self._vocab_size, self._hidden_size, self._layers = vocab_size, hidden_size, layers
        self._request_ids = itertools.count()

    def create(
        self,
        prompt: EncodedPrompt,
        start: object,
        adapter: PackedAdapter | None,
        *,
        logits: object,
        hidden_states: object,
    ) -> ForwardRequest:
        count = len(prompt.token_ids)
        if not -count <= (given := checks.integer()("start", start)) < count:
            checks.refuse("start", f"a position among the prompt's {count} tokens", start)
        first = given % count
        numbers = checks.list_of(checks.integer())("hidden_states", hidden_states)
        layers = {number: self._place_of(number) for number in numbers}

        def rows(width: int) -> np.ndarray:
            return np.empty((count - first, width), np.float32)

        arrays = PromptArrays(
            first,
            rows(self._vocab_size) if checks.flag("logits", logits) else None,
            {place: rows(self._hidden_size) for place in layers.values()},
        )
        seq = Sequence(
            tokens=array("i", prompt.token_ids),
            num_prompt_tokens=count,
            max_length=count + 1,
            params=_GREEDY,
            noise_key=(0, 0),
            unscored=range(first, count),
            arrays=arrays if logits or layers else None,
            cache_salt=prompt.cache_salt,
            images=prompt.images,
            image_digests={span.start: span.image.digest for span in prompt.images},
            adapter=adapter,
            adapter_digest=adapter.digest if adapter else None,
        )
        request_id = str(next(self._request_ids))
        return ForwardRequest(request_id=request_id, seq=seq, start=first, layers=layers)

    def _place_of(self, number: int) -> int:
        layer = number + self._layers[-1] + 1 if number < 0 else number
        if layer not in self._layers:
            raise InvalidInputError(
                f"hidden_states has layer {number}, and this engine keeps those of "
                f"{sorted(set(self._layers))}: list others in its hidden_state_layers"
            )
        return self._layers.index(layer)
