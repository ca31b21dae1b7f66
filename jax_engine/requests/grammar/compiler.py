"""The grammars of structured output. Requests with the same one share it, and it is built once."""

import copy
import functools
import json
import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from llguidance import LLMatcher, LLTokenizer

from jax_engine.errors import InvalidInputError, first_line
from jax_engine.requests.grammar import worker
from jax_engine.sampling_params import StructuredOutputsParams

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Grammars that no request uses are kept up to these. Build time stands in for memory.
_KEPT_GRAMMARS, _KEPT_SECONDS, _KEPT_SECONDS_EACH = 128, 2.0, 0.4
# llguidance recurses along a chain of rules, and an overflow would end the process.
_LEAST_STACK_BYTES, _STACK_BYTES_PER_CHARACTER, _MOST_STACK_BYTES = 2**26, 4096, 2**32
_sizing_stacks = threading.Lock()


@dataclass(eq=False)
class Grammar:
    """A structured-output grammar, which the requests that use it share."""

    source: str  # Its fields, as JSON.
    # Building sets the first two, or else the error.
    matcher: LLMatcher | None = None  # At the start. Copy it before use.
    first_mask: bytes = b""
    error: str | None = None
    seconds: float = 0
    building: threading.Lock = field(default_factory=threading.Lock)

    @property
    def is_built(self) -> bool:
        return self.matcher is not None or self.error is not None

    def check(self) -> None:
        if self.error is not None:
            raise InvalidInputError(f"structured_outputs is invalid: {self.error}")


class GrammarCompiler:
    """Compiles grammars with llguidance, and caches them."""

    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", vocab_size: int, eos_ids: Collection[int]
    ) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos_ids = sorted(eos_ids)
        self._lock = threading.Lock()
        self._in_use = weakref.WeakValueDictionary[str, Grammar]()
        self._kept = OrderedDict[Grammar, None]()  # Least recently used first.

    def find(self, params: StructuredOutputsParams) -> Grammar:
        """A quick lookup. The result may not be built yet."""
        self.guidance_tokenizer  # noqa: B018 (It refuses a model that it does not support.)
        try:
            source = json.dumps(vars(params))
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidInputError(f"structured_outputs is invalid: {first_line(error)}") from None
        with self._lock:
            if (grammar := self._in_use.setdefault(source, Grammar(source))) in self._kept:
                self._kept.move_to_end(grammar)
        return grammar

    def build(self, grammar: Grammar, translate: Callable[[str], str] | None = None) -> None:
        """`translate` takes the source, and raises ValueError if the grammar is refused."""

        def work() -> None:
            start = time.thread_time()
            try:
                here = functools.partial(worker.translate, special_tokens=self.special_tokens)
                text = (translate or here)(grammar.source)
                matcher, grammar.first_mask = worker.build(self.guidance_tokenizer, text)
                grammar.matcher, grammar.seconds = matcher, time.thread_time() - start
            except ValueError as error:
                grammar.error = first_line(error)[:300]

        with grammar.building:
            if not grammar.is_built:
                # One that `translate` has tried out is known to need little stack.
                _on_a_large_stack(work, 0 if translate else len(grammar.source))
                self._keep(grammar)

    @functools.cached_property
    def tokenizer_arguments(self) -> dict[str, Any]:
        """Those of LLTokenizer."""
        backend = copy.copy(self._tokenizer.backend_tokenizer)
        backend.no_padding()
        backend.no_truncation()
        size = max(self._vocab_size, len(self._tokenizer))
        return {"tokenizer": backend.to_str(), "n_vocab": size, "eos_token": self._eos_ids}

    @functools.cached_property
    def guidance_tokenizer(self) -> LLTokenizer:
        if not self._eos_ids:
            raise InvalidInputError("structured_outputs needs a model with an end-of-text token")
        try:
            return LLTokenizer(**self.tokenizer_arguments)
        except (AttributeError, ValueError) as error:
            raise InvalidInputError(
                f"structured_outputs does not support this tokenizer: {first_line(error)}"
            ) from error

    @functools.cached_property
    def special_tokens(self) -> dict[str, int]:
        """Those that llguidance does not take for text."""
        added, is_special = (
            self._tokenizer.get_added_vocab(),
            self.guidance_tokenizer.is_special_token,
        )
        return {text: token for text, token in added.items() if is_special(token)}

    def _keep(self, grammar: Grammar) -> None:
        with self._lock:
            if grammar.seconds <= _KEPT_SECONDS_EACH:
                self._kept[grammar] = None
            while (
                len(self._kept) > _KEPT_GRAMMARS
                or sum(each.seconds for each in self._kept) > _KEPT_SECONDS
            ):
                self._kept.popitem(last=False)


def _on_a_large_stack(work: Callable[[], None], characters: int) -> None:
    """Only the pages that it touches take memory, and they are freed with the thread."""
    size = min(_LEAST_STACK_BYTES + _STACK_BYTES_PER_CHARACTER * characters, _MOST_STACK_BYTES)
    with ThreadPoolExecutor(1, "jax-engine-grammar") as thread:
        with _sizing_stacks:
            usual = threading.stack_size(size - size % 2**20)
            try:
                done = thread.submit(work)
            finally:
                threading.stack_size(usual)
        done.result()
