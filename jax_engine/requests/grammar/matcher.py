"""Follows each sample through its grammar, and computes the masks."""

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
        self._token: int | None = None  # The last, until the matcher has taken it.
        self._mask = b""

    def advance(self, token: int) -> None:
        self._token = token
        if self._threads is not None:
            self._pending = self._threads.submit(self._compute, is_slow=self._is_slow)

    @property
    def pending_mask(self) -> PendingMask | None:
        if self._pending is None or self._pending.done():
            return None
        return PendingMask(self._pending, self._is_slow)

    def mask(self) -> bytes:
        if self._pending is not None:
            self._pending.result()
        elif self._token is not None:
            self._compute()
        return self._mask or self.grammar.first_mask

    def cancel(self) -> None:
        if self._pending is not None:
            self._pending.cancel()

    def _compute(self) -> None:
        assert self.grammar.matcher is not None
        assert self._token is not None
        start = time.thread_time()
        matcher = self._matcher = self._matcher or self.grammar.matcher.deep_copy()
        matcher.consume_token(self._token)
        self._token, self._mask = None, matcher.compute_bitmask()
        if matcher.is_error():
            self.problem = f"the structured output failed: {describe_error(matcher)}"
        self._is_slow = time.thread_time() - start > MASK_SECONDS
