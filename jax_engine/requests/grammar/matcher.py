"""Follows each sample through its grammar, and computes the masks."""

import functools
import time
from concurrent import futures

from llguidance import LLMatcher

from jax_engine.requests.grammar.compiler import Grammar
from jax_engine.requests.grammar.worker import describe_error
from jax_engine.requests.interface import MASK_SECONDS, PendingMask
from jax_engine.utils.threads import SplitExecutor


class GrammarMatcher:
    """One sample's state in a grammar. Without `threads`, a mask is computed when it is read."""

    def __init__(self, grammar: Grammar, threads: SplitExecutor | None) -> None:
        self.grammar = grammar
        self.problem: str | None = None  # Why the grammar cannot go on.
        self._pending: futures.Future[None] | None = None
        self._is_slow = False  # Whether the last mask was.
        self._threads = threads
        self._matcher: LLMatcher | None = None
        self._tokens: list[int] = []  # The latest, until the matcher takes them.
        self._masks: list[bytes] = []  # For the next token, and after some of these drafts.
        self._drafts: tuple[int, ...] = ()

    def advance(self, token: int) -> None:
        self._tokens.append(token)

    def pending_mask(self, drafts: tuple[int, ...]) -> PendingMask | None:
        if self._tokens and self._threads is not None:
            compute = functools.partial(self._compute, self._tokens, drafts)
            self._tokens, self._pending = [], self._threads.submit(compute, is_slow=self._is_slow)
        if self._pending is None or self._pending.done():
            return None
        return PendingMask(self._pending, self._is_slow)

    def masks(self, drafts: tuple[int, ...]) -> list[bytes]:
        if self._pending is not None:
            self._pending.result()
        if self._tokens:
            self._compute(self._tokens, drafts)
            self._tokens = []
        # After a pause, a sequence may have other drafts.
        return self._masks[: None if drafts == self._drafts else 1] or [self.grammar.first_mask]

    def cancel(self) -> None:
        if self._pending is not None:
            self._pending.cancel()

    def _compute(self, tokens: list[int], drafts: tuple[int, ...]) -> None:
        assert self.grammar.matcher is not None
        start = time.thread_time()
        matcher = self._matcher = self._matcher or self.grammar.matcher.deep_copy()
        for token in tokens:
            matcher.consume_token(token)
        self._masks, self._drafts = [matcher.compute_bitmask()], drafts
        self._is_slow = time.thread_time() - start > MASK_SECONDS
        if matcher.is_error():
            self.problem = f"the structured output failed: {describe_error(matcher)}"
        elif drafts:
            self._look_ahead(matcher.deep_copy(), start + MASK_SECONDS / 2)

    def _look_ahead(self, matcher: LLMatcher, deadline: float) -> None:
        """Drafts are not worth a pause. An error is left for the step that really reaches it."""
        for draft in self._drafts:
            is_late = self._threads is not None and time.thread_time() > deadline
            if is_late or not self._masks[-1][draft // 8] >> draft % 8 & 1:
                return
            matcher.consume_token(draft)
            mask = matcher.compute_bitmask()
            if matcher.is_error():
                return
            self._masks.append(mask)
