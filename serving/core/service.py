"""What the protocols share: the engine, whether it takes requests, and who may send them."""

import asyncio
import contextlib
import functools
import hmac
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from typing import TYPE_CHECKING

from jax_engine.serving.core.failures import RequestError, explain, too_large, unavailable
from jax_engine.serving.core.handle import RequestHandle
from jax_engine.serving.core.metrics import Metrics
from jax_engine.serving.core.options import ServerOptions

if TYPE_CHECKING:
    from jax_engine import AsyncLLM

_LARGEST_BODIES = 16  # The open requests' bytes add up to at most this many of the largest.


class Service:
    def __init__(self, model: str, options: ServerOptions, tokenizer: str | None = None) -> None:
        self.model, self.options = model, options
        self.tokenizer_name = tokenizer or model
        self.names = options.served_model_name or [model]
        self.metrics = Metrics(self.names[0])
        self.started_at = self.last_request_at = time.time()
        self.why_not_ready: str | None = "the model is loading"
        self.handles: set[RequestHandle] = set()
        self.is_idle = asyncio.Event()
        self.is_idle.set()
        # Large requests take turns at their slow work, so that small ones never wait for it.
        self.large_work = ThreadPoolExecutor(1, "jax-engine-large")
        self._llm: AsyncLLM | None = None
        self._open_sequences = self._open_bytes = self._capacity = 0

    @property
    def is_open(self) -> bool:
        """Whether it is ready, or has been."""
        return self._llm is not None

    @property
    def llm(self) -> "AsyncLLM":
        if self._llm is None:
            raise unavailable(str(self.why_not_ready))
        return self._llm

    @functools.cached_property
    def has_tokenizer(self) -> bool:
        return bool(self.llm.model_info.tokenizer_files)

    @functools.cached_property
    def special_tokens(self) -> dict[int, str]:
        added = self.llm.get_tokenizer().added_tokens_decoder if self.has_tokenizer else {}
        return {index: token.content for index, token in added.items() if token.special}

    def open(self, llm: "AsyncLLM") -> None:
        self._llm = self.metrics.llm = llm
        self._capacity = llm.info.max_num_seqs + self.options.max_queue_depth
        self.why_not_ready = None

    def authenticate(self, authorization: bytes) -> int:
        """Returns the tenant, which is the number of the key."""
        scheme, _, token = authorization.partition(b" ")
        matches = [
            hmac.compare_digest(token.strip(), key.encode()) for key in self.options.api_key or ()
        ]
        if matches and not (scheme.lower() == b"bearer" and any(matches)):
            message = "the API key is missing or wrong: send `Authorization: Bearer KEY`"
            raise RequestError(HTTPStatus.UNAUTHORIZED, "invalid_api_key", message)
        return matches.index(True) if matches else 0

    def check_model(self, name: str | None) -> None:
        if name and name not in self.names:
            message = f"the model {name[:200]!r} is not served here; {self.names[0]!r} is"
            raise RequestError(HTTPStatus.NOT_FOUND, "model_not_found", message, "model")

    @contextlib.contextmanager
    def admit(self, tenant: int) -> Iterator[RequestHandle]:
        """A request holds its place until its answer is sent. Whatever is left is then aborted."""
        if self.why_not_ready is not None:
            raise unavailable(self.why_not_ready)
        self.last_request_at = time.time()
        handle = RequestHandle(self, tenant)
        self.claim(handle, 1)
        self.handles.add(handle)
        self.is_idle.clear()
        try:
            yield handle
        finally:
            handle.abort()
            self._open_sequences -= handle.sequences
            self._open_bytes -= handle.size
            self.handles.remove(handle)
            if not self.handles:
                self.is_idle.set()

    def claim(self, handle: RequestHandle, sequences: int) -> None:
        """Sets how many places the handle holds."""
        if sequences > self._capacity:
            raise too_large(
                f"the request has {sequences} sequences, and --max-queue-depth allows "
                f"{self._capacity} at once"
            )
        if self._open_sequences - handle.sequences + sequences > self._capacity:
            message = f"the queue is full, with {self._open_sequences} open sequences: try again"
            raise RequestError(HTTPStatus.TOO_MANY_REQUESTS, "queue_full", message)
        self._open_sequences += sequences - handle.sequences
        handle.sequences = sequences

    def claim_bytes(self, handle: RequestHandle, count: int) -> None:
        """Adds to what the handle holds. A small request is never refused."""
        most = _LARGEST_BODIES * self.options.max_body_bytes
        self._open_bytes += count
        handle.size += count
        if handle.is_large and self._open_bytes > most:
            message = f"the queue is full, with {most} bytes of open requests: try again"
            raise RequestError(HTTPStatus.TOO_MANY_REQUESTS, "queue_full", message)

    def report(self, error: Exception) -> RequestError:
        """Counts an error that is about to be sent."""
        failure = explain(error, self._llm.max_model_len if self._llm else 0)
        self.metrics.count_error(failure.status)
        return failure
