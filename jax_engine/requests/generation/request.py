"""A generation request and its logprobs."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from jax_engine.inputs.prompt_types import EncodedPrompt
from jax_engine.outputs import Logprob, RequestOutput
from jax_engine.requests.generation.completion import Completion
from jax_engine.requests.grammar.compiler import Grammar
from jax_engine.requests.vocabulary import Vocabulary
from jax_engine.sampling_params import SamplingParams
from jax_engine.scheduler.runner_interface import StepResult, TokenScores


@dataclass(eq=False, slots=True, kw_only=True)
class GenerationRequest:
    """One prompt with its `n` samples. It turns step results into a `RequestOutput`."""

    request_id: str
    prompt: EncodedPrompt
    params: SamplingParams
    completions: list[Completion]
    vocabulary: Vocabulary | None
    grammar: Grammar | None = None
    starts_text: bool = False  # Whether the output is a text of its own, as a chat's reply is.

    _prompt_logprobs: list[dict[int, Logprob] | None] = field(default_factory=lambda: [None])

    def receive(
        self, completion: Completion, result: StepResult, rows: range, scored: range
    ) -> None:
        if result.prompt_logprobs is not None:
            for index in scored:
                token = self.prompt.token_ids[len(self._prompt_logprobs)]
                self._prompt_logprobs.append(
                    self._logprobs_at(
                        token, result.prompt_logprobs, index, self.params.prompt_logprobs
                    )
                )
        for row in rows:
            token, scores, count = result.tokens[row], result.logprobs, self.params.logprobs
            entry = None
            if scores is not None and count is not None:
                is_first = self.starts_text and not completion.tokens
                entry = self._logprobs_at(token, scores, row, count, starts_text=is_first)
            completion.add(token, entry)
            if completion.finish_reason is not None:
                break

    def take_output(self, completions: Iterable[Completion], *, finished: bool) -> RequestOutput:
        wants_scores = self.params.prompt_logprobs is not None
        return RequestOutput(
            request_id=self.request_id,
            prompt=self.prompt.text,
            prompt_token_ids=self.prompt.token_ids,
            prompt_logprobs=self._prompt_logprobs if wants_scores else None,
            num_cached_tokens=self.completions[0].seq.num_cached_tokens or 0,
            outputs=[completion.take_output() for completion in completions],
            finished=finished,
        )

    def _logprobs_at(
        self,
        token: int,
        scores: TokenScores[np.ndarray],
        row: int,
        count: int | None,
        *,
        starts_text: bool = False,
    ) -> dict[int, Logprob]:
        """The chosen token first, then the `count` likeliest."""

        def decode(token: int) -> str | None:
            vocabulary = self.vocabulary
            return vocabulary.text_of(token, starts_text=starts_text) if vocabulary else None

        entry = {token: Logprob(float(scores.chosen[row]), int(scores.ranks[row]), decode(token))}
        top = zip(
            scores.top_ids[row, :count].tolist(), scores.top[row, :count].tolist(), strict=True
        )
        for rank, (other, value) in enumerate(top, start=1):
            entry[other] = Logprob(value, rank, decode(other))
        return entry
