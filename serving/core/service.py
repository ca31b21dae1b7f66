"""What HTTP and gRPC share: authentication, admission control and the calls to the engine."""

import asyncio
import contextlib
import dataclasses
import functools
import hmac
import json
import time
import uuid
from collections.abc import Awaitable, Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from typing import TYPE_CHECKING, Any, TypeVar

from jax_engine import (
    CompletionOutput,
    JaxEngineError,
    LoRARequest,
    OutputStream,
    PoolingParams,
    PoolingRequestOutput,
    RequestOutput,
    SamplingParams,
    StructuredOutputsParams,
)
from jax_engine.serving.chat.parser import AUTO, Parsers
from jax_engine.serving.core import failures, limits
from jax_engine.serving.core.adapters import Adapters
from jax_engine.serving.core.failures import RequestError, invalid, logger, too_large, unavailable
from jax_engine.serving.core.metrics import Metrics, Recorder
from jax_engine.serving.core.options import ServerOptions
from jax_engine.serving.core.profiler import Profiler
from jax_engine.serving.core.response_store import ResponseStore

if TYPE_CHECKING:
    from jax_engine import AsyncLLM

T = TypeVar("T")

_LARGE_BYTES = 2**16
_LARGEST_BODIES = 16  # The open requests' bytes add up to at most this many of the largest.
_STRUCTURE_FIELDS = {field.name for field in dataclasses.fields(StructuredOutputsParams)}

# Fields of SamplingParams, with those of its structured_outputs as a dictionary.
Sampling = Mapping[str, Any]
PoolingMethod = Callable[..., Awaitable[list[PoolingRequestOutput]]]


class Service:
    """The server's state: its engine, its readiness and its open requests."""

    def __init__(self, model: str, options: ServerOptions, tokenizer: str | None = None) -> None:
        self.model, self.options = model, options
        self.tokenizer_name = tokenizer or model
        self.names = options.served_model_name or [model]
        self.adapters = Adapters(options, self.names)
        self.metrics = Metrics(self.names[0], self._adapters_in_use)
        self.responses, self.profiler = ResponseStore(options), Profiler(options.profiler_dir)
        self.started_at = self.last_request_at = time.time()
        self.why_not_ready: str | None = "the model is loading"
        self.handles: set[RequestHandle] = set()
        self.is_idle = asyncio.Event()
        self.is_idle.set()
        # Large requests take turns at their slow work, so that small ones never wait for it.
        self.large_work = ThreadPoolExecutor(1, "jax-engine-large")
        self._llm: AsyncLLM | None = None
        self._has_special_tokens: dict[str, bool] = {}
        self.open_sequences = self.open_bytes = self.capacity = 0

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

    @functools.cached_property
    def template(self) -> str:
        own = self.llm.get_tokenizer().chat_template if self.has_tokenizer else None
        return str(self.options.chat_template or own or "")

    @functools.cached_property
    def parsers(self) -> Parsers:
        options = self.options
        parsers = Parsers.choose(self.template, options.tool_call_parser, options.reasoning_parser)
        is_wanted = options.enable_auto_tool_choice or options.tool_call_parser == AUTO
        if parsers.tool_calls is None and is_wanted:  # Earlier calls reach such a model as JSON.
            return Parsers.choose(self.template, "llama3_json", options.reasoning_parser)
        return parsers

    def has_special_tokens(self, text: str) -> bool:
        if text not in self._has_special_tokens:
            self._has_special_tokens[text] = any(x in text for x in self.special_tokens.values())
        return self._has_special_tokens[text]

    def open(self, llm: "AsyncLLM") -> None:
        self._llm = self.metrics.llm = llm
        self.capacity = llm.info.max_running_seqs + self.options.max_queue_depth
        self.why_not_ready = None

    def authenticate(self, headers: Mapping[str, Any]) -> int:
        """Returns the tenant: the index of the API key that matches."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = [headers.get("x-api-key", ""), token if scheme.lower() == "bearer" else ""]
        matches = [
            any(hmac.compare_digest(each.strip().encode(), key.encode()) for each in given)
            for key in self.options.api_key or ()
        ]
        if matches and not any(matches):
            message = "the API key is missing or wrong: send `Authorization: Bearer KEY`"
            raise RequestError(HTTPStatus.UNAUTHORIZED, "invalid_api_key", message)
        return matches.index(True) if matches else 0

    def class_labels(self, params: PoolingParams, width: int) -> list[str]:
        """The name of each column of a classifier's result."""
        names = self.llm.model_info.config.get("id2label") or {}
        if not params.returned_token_ids and len(names) != width:
            names = {}
        columns = params.returned_token_ids or range(width)
        return [str(names.get(str(column), f"LABEL_{column}")) for column in columns]

    def check_model(self, name: str | None) -> LoRARequest | None:
        """Returns the adapter, if the name is one's."""
        if name and name not in self.names and name not in self.adapters.by_name:
            message = f"the model {name[:200]!r} is not served here; {self.names[0]!r} is"
            raise RequestError(HTTPStatus.NOT_FOUND, "model_not_found", message, "model")
        return self.adapters.by_name.get(name or "")

    @contextlib.contextmanager
    def admit(self, tenant: int) -> Iterator["RequestHandle"]:
        """A request counts against the queue until it is answered. Leaving aborts the rest."""
        if self.why_not_ready is not None:
            raise unavailable(self.why_not_ready)
        self.last_request_at = time.time()
        handle = RequestHandle(self, tenant)
        handle.claim(1)
        self.handles.add(handle)
        self.is_idle.clear()
        try:
            yield handle
        finally:
            handle.abort()
            self.open_sequences -= handle.sequences
            self.open_bytes -= handle.size
            self.handles.remove(handle)
            if not self.handles:
                self.is_idle.set()

    def report(self, error: Exception) -> RequestError:
        """Counts an error that is about to be sent."""
        if type(error) is JaxEngineError and self._llm is not None and self._llm.is_sleeping:
            error = unavailable("the engine is asleep")
        failure = failures.explain(error, self._llm.max_model_len if self._llm else 0)
        self.metrics.count_error(failure.status)
        return failure

    def _adapters_in_use(self) -> list[str]:
        return sorted({each.model_name for each in self.handles if each.adapter})


class RequestHandle:
    """One admitted request: it enforces the limits, calls the engine and records metrics."""

    def __init__(self, service: Service, tenant: int) -> None:
        self.service, self.llm, self.options = service, service.llm, service.options
        self.id = uuid.uuid4().hex
        self.log_id = self.id  # Or the client's X-Request-Id.
        self.tenant = tenant
        self.client_id: str | None = None  # The id by which its tenant can abort it.
        self.cache_salt: str | None = None
        self.adapter: LoRARequest | None = None
        self.priority = 0
        self.sequences = self.size = 0  # What it counts against the queue; size is in bytes.
        self._recorder = Recorder(service.metrics, time.monotonic())
        self._is_aborted = False
        self._interruption: str | None = None
        self._abort: Callable[[], object] = lambda: None

    @property
    def model_name(self) -> str:
        return self.adapter.lora_name if self.adapter else self.service.names[0]

    @property
    def is_large(self) -> bool:
        return self.size > _LARGE_BYTES

    async def prepare(self, work: Callable[[], T]) -> T:
        """Runs work that grows with the request, off the event loop if the request is large."""
        if not self.is_large:
            return work()
        return await asyncio.wrap_future(self.service.large_work.submit(work))

    def claim(self, sequences: int) -> None:
        """Sets how many sequences the request counts for, which is at least one."""
        service, sequences = self.service, max(1, sequences)
        if sequences > service.capacity:
            raise too_large(
                f"the request has {sequences} sequences, and --max-queue-depth allows "
                f"{service.capacity} at once"
            )
        if service.open_sequences - self.sequences + sequences > service.capacity:
            raise _queue_full(f"{service.open_sequences} open sequences")
        service.open_sequences += sequences - self.sequences
        self.sequences = sequences

    def claim_bytes(self, count: int) -> None:
        """Adds to the request's size. A small request is never refused."""
        most = _LARGEST_BODIES * self.options.max_body_bytes
        self.service.open_bytes += count
        self.size += count
        if self.is_large and self.service.open_bytes > most:
            raise _queue_full(f"{most} bytes of open requests")

    def abort(self) -> None:
        self._is_aborted = True
        self._abort()

    def interrupt(self, cause: str) -> None:
        """Aborts it against the client's wish, so that it ends in an error."""
        self._interruption = cause
        self.abort()

    def check(self, sample: CompletionOutput) -> None:
        _raise_if_failed(sample.error)
        if sample.finish_reason == "abort" and self._interruption is not None:
            raise unavailable(self._interruption)

    async def generate(
        self,
        prompts: list[Any],
        sampling: Sampling,
        *,
        add_special_tokens: bool = True,
        truncate_prompt_tokens: int | None = None,
        use_model_defaults: bool = True,
    ) -> OutputStream[RequestOutput]:
        """Returns once the prompts have passed their checks."""
        if "generate" not in self.llm.supported_tasks:
            raise invalid(f"this model cannot generate: it does {self.llm.supported_tasks[0]}")
        defaults = (
            self.llm.get_default_sampling_params() if use_model_defaults else SamplingParams()
        )
        params = await self.prepare(lambda: self._checked(defaults, sampling))
        self._accept(prompts, len(prompts) * params.n)
        if truncate_prompt_tokens == -1:
            truncate_prompt_tokens = max(1, self.llm.max_model_len - (params.max_tokens or 1))
        stream = await self.llm.submit(
            prompts,
            params,
            self.id,
            add_special_tokens=add_special_tokens,
            truncate_prompt_tokens=truncate_prompt_tokens,
            cache_salt=self.cache_salt,
            priority=self.priority,
            on_output=self._recorder.generated,
            lora_request=self.adapter,
        )
        self._on_abort(stream.abort)
        return stream

    async def pool(
        self, method: PoolingMethod, prompts: list[Any], **options: Any
    ) -> list[PoolingRequestOutput]:
        """`method` is one of the engine's that take prompts, such as `embed`."""
        if self.cache_salt is not None:
            given = ({"prompt": each} if isinstance(each, str) else each for each in prompts)
            prompts = [{**each, "cache_salt": self.cache_salt} for each in given]
        return await self._pool(prompts, functools.partial(method, prompts, **options))

    async def score(
        self, queries: list[str], documents: list[str], params: PoolingParams
    ) -> list[PoolingRequestOutput]:
        if self.cache_salt is not None:
            raise invalid("cache_salt is not supported for scoring", "cache_salt")
        template = self.options.chat_template if "classify" in self.llm.supported_tasks else None
        score = functools.partial(
            self.llm.score, queries, documents, pooling_params=params, chat_template=template
        )
        return await self._pool(max(documents, queries, key=len) if documents else [], score)

    async def _pool(self, inputs: list[Any], call: PoolingMethod) -> list[PoolingRequestOutput]:
        if "generate" in self.llm.supported_tasks:
            raise invalid("this model generates: to embed with it, serve it with --runner pooling")
        self._accept(inputs, len(inputs))
        task = asyncio.ensure_future(call(priority=self.priority))
        self._on_abort(task.cancel)
        await asyncio.wait([task])
        if task.cancelled() and self._interruption is not None:
            raise unavailable(self._interruption)
        if task.cancelled():
            raise RequestError(HTTPStatus.CONFLICT, None, "the request was aborted")
        results = task.result()
        for result in results:
            self._recorder.pooled(result)
        for result in results:
            _raise_if_failed(result.error)
        return results

    def _check_size(self, name: str, value: object) -> None:
        size = len(json.dumps(value, ensure_ascii=False).encode(errors="replace"))
        if size > (most := self.options.max_schema_bytes):
            raise too_large(f"{name} has {size} bytes, and --max-schema-bytes is {most}")

    def _on_abort(self, abort: Callable[[], object]) -> None:
        self._abort = abort
        if self._is_aborted:
            abort()

    def _accept(self, inputs: list[Any], sequences: int) -> None:
        if not inputs:
            raise invalid("the request has no input")
        self.claim(sequences)
        if self.options.enable_log_requests:
            shown = [x.get("prompt", x) if isinstance(x, dict) else x for x in inputs]
            logger.info("jax-engine: request %s: %r", self.log_id, shown)

    def _checked(self, defaults: SamplingParams, sampling: Sampling) -> SamplingParams:
        fields = dict(sampling)
        if isinstance(n := fields.get("n"), int) and n > self.options.max_n:
            raise too_large(f"n is {n}, and --max-n is {self.options.max_n}")
        limits.check_entries(fields)
        for name in ("stop", "stop_token_ids", "bad_words"):
            self._check_size(name, fields.get(name))
        if (structure := fields.get("structured_outputs")) is not None:
            self._check_size("the schema or grammar", structure)
            if unknown := structure.keys() - _STRUCTURE_FIELDS:
                raise invalid(f"structured_outputs does not support {min(unknown)!r}")
            fields["structured_outputs"] = StructuredOutputsParams(**structure)
        return dataclasses.replace(defaults, **fields)


def _queue_full(load: str) -> RequestError:
    message = f"the queue is full, with {load}: try again"
    return RequestError(HTTPStatus.TOO_MANY_REQUESTS, "queue_full", message)


def _raise_if_failed(error: str | None) -> None:
    if error is not None:
        raise RequestError(HTTPStatus.INTERNAL_SERVER_ERROR, "request_failed", error)
