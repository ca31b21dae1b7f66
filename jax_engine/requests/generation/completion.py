"""One sample's output as it grows, and the rules by which it ends."""

from dataclasses import dataclass, field

from jax_engine.outputs import CompletionOutput, Logprob
from jax_engine.requests.generation.constraints import Constraints
from jax_engine.requests.generation.detokenizer import Detokenizer
from jax_engine.requests.generation.stop_strings import StopStrings
from jax_engine.requests.grammar.matcher import GrammarMatcher
from jax_engine.scheduler.sequence import Sequence


@dataclass(eq=False, slots=True, kw_only=True)
class Completion:
    """The output of one sampled sequence. It detokenizes, and checks the stop conditions."""

    index: int
    seq: Sequence
    eos_ids: frozenset[int]  # Empty with ignore_eos.
    stop_ids: frozenset[int]
    stop_strings: StopStrings
    detokenizer: Detokenizer | None
    constraints: Constraints | None

    tokens: list[int] = field(default_factory=list)
    finish_reason: str | None = None
    _stop_reason: int | str | None = None
    _error: str | None = None
    _text: list[str] = field(default_factory=list)  # Since the last `take_output`, like _logprobs.
    _logprobs: list[dict[int, Logprob]] = field(default_factory=list)
    _cumulative_logprob: float = 0.0
    _tokens_taken: int = 0

    @property
    def matcher(self) -> GrammarMatcher | None:
        return None if self.constraints is None else self.constraints.matcher

    def add(self, token: int, logprobs: dict[int, Logprob] | None) -> None:
        matcher = self.matcher
        if matcher is not None and matcher.problem is not None:
            self.fail(matcher.problem)
            return
        seq, params = self.seq, self.seq.params
        if seq.ending_ids is not None:
            self._catch_up(len(seq.tokens) - 1)
        self.tokens.append(token)
        if logprobs is not None:
            self._logprobs.append(logprobs)
            self._cumulative_logprob += logprobs[token].logprob

        is_stop_token = token in self.eos_ids or token in self.stop_ids
        if self.detokenizer is not None and (
            not is_stop_token or params.include_stop_str_in_output
        ):
            piece = self.detokenizer.push(token)
            text, stop = self.stop_strings.push(
                piece, may_stop=len(self.tokens) > params.min_tokens
            )
            self._text.append(text)
            if stop is not None:
                self.finish_reason, self._stop_reason = "stop", stop
                self._drop_matcher()
                return
        if is_stop_token:
            self._end("stop")
            self._stop_reason = None if token in self.eos_ids else token
        elif seq.num_prompt_tokens + len(self.tokens) >= seq.max_length:
            self._end("length")
        elif self.constraints is not None:
            self.constraints.advance(token)

    def fail(self, cause: str) -> None:
        self._end("error")
        self._error = cause

    def abort(self) -> None:
        self._end("abort")

    def take_output(self) -> CompletionOutput:
        """What was added since the last call."""
        wants_logprobs = self.seq.params.logprobs is not None
        output = CompletionOutput(
            index=self.index,
            text="".join(self._text),
            token_ids=self.tokens[self._tokens_taken :],
            logprobs=self._logprobs if wants_logprobs else None,
            cumulative_logprob=self._cumulative_logprob if wants_logprobs else None,
            finish_reason=self.finish_reason,
            stop_reason=self._stop_reason,
            error=self._error,
        )
        self._text, self._logprobs, self._tokens_taken = [], [], len(self.tokens)
        return output

    def _catch_up(self, end: int) -> None:
        """Takes the tokens up to `end` that it has not heard of. None of them ends it."""
        if skipped := self.seq.tokens[self.seq.num_prompt_tokens + len(self.tokens) : end].tolist():
            self.tokens += skipped
            if self.detokenizer is not None:
                self._text.append(self.detokenizer.push_many(skipped))

    def _end(self, reason: str) -> None:
        if self.seq.ending_ids is not None:
            self._catch_up(len(self.seq.tokens))
        self.finish_reason = reason
        self._drop_matcher()
        if self.detokenizer is not None:
            self._text += [self.stop_strings.flush(), self.detokenizer.flush()]

    def _drop_matcher(self) -> None:
        """It may be large, and the output may wait long for its reader."""
        if (matcher := self.matcher) is not None:
            matcher.cancel()
            self.constraints = None
