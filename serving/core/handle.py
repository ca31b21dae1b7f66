"""One admitted request, on its way to the engine."""

import asyncio
import dataclasses
import json
import time
import uuid
from collections.abc import Awaitable, Callable, Mapping
from http import HTTPStatus
from typing import TYPE_CHECKING, Any, TypeVar

from jax_engine import (
    CompletionOutput,
    OutputStream,
    PoolingRequestOutput,
    RequestOutput,
    SamplingParams,
    StructuredOutputsParams,
)
from jax_engine.serving.core import limits
from jax_engine.serving.core.failures import (
    RequestError,
    invalid,
    logger,
    raise_if_failed,
    too_large,
    unavailable,
)
from jax_engine.serving.core.metrics import Recorder

if TYPE_CHECKING:
    from jax_engine.serving.core.service import Service

T = TypeVar("T")

_LARGE_BYTES = 2**16
_STRUCTURE_FIELDS = {field.name for field in dataclasses.fields(StructuredOutputsParams)}

# Fields of SamplingParams, with those of its structured_outputs as a dictionary.
Sampling = Mapping[str, Any]


class RequestHandle:
    def __init__(self, service: "Service", tenant: int) -> None:
        self.service, self.llm, self.options = service, service.llm, service.options
        self.id = uuid.uuid4().hex
        self.tenant = tenant
        self.client_id: str | None = None  # By which its tenant aborts it.
        self.cache_salt: str | None = None
        self.priority = 0
        self.sequences = self.size = 0  # The places and the bytes that it holds.
        self._recorder = Recorder(service.metrics, time.monotonic())
        self._is_aborted = False
        self._interruption: str | None = None
        self._abort: Callable[[], object] = lambda: None

    @property
    def is_large(self) -> bool:
        return self.size > _LARGE_BYTES

    async def prepare(self, work: Callable[[], T]) -> T:
        """For work that grows with the request. If that is large, it leaves the event loop."""
        if not self.is_large:
            return work()
        return await asyncio.wrap_future(self.service.large_work.submit(work))

    def abort(self) -> None:
        self._is_aborted = True
        self._abort()

    def interrupt(self, cause: str) -> None:
        """Aborts it against the client's wish, so that it ends in an error."""
        self._interruption = cause
        self.abort()

    def check(self, sample: CompletionOutput) -> None:
        raise_if_failed(sample.error)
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
        self._claim(prompts, len(prompts) * params.n)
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
        )
        self._on_abort(stream.abort)
        return stream

    async def pool(
        self, inputs: list[Any], call: Callable[[], Awaitable[list[PoolingRequestOutput]]]
    ) -> list[PoolingRequestOutput]:
        if "generate" in self.llm.supported_tasks:
            raise invalid("this model generates: to embed with it, serve it with --runner pooling")
        self._claim(inputs, len(inputs))
        task = asyncio.ensure_future(call())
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
            raise_if_failed(result.error)
        return results

    def salted(self, prompts: list[Any]) -> list[Any]:
        """For pooling."""
        if self.cache_salt is None:
            return prompts
        given = ({"prompt": each} if isinstance(each, str) else each for each in prompts)
        return [{**each, "cache_salt": self.cache_salt} for each in given]

    def check_size(self, name: str, value: object) -> None:
        size = len(json.dumps(value, ensure_ascii=False).encode(errors="replace"))
        if size > (most := self.options.max_schema_bytes):
            raise too_large(f"{name} has {size} bytes, and --max-schema-bytes is {most}")

    def _on_abort(self, abort: Callable[[], object]) -> None:
        self._abort = abort
        if self._is_aborted:
            abort()

    def _claim(self, inputs: list[Any], sequences: int) -> None:
        if not inputs:
            raise invalid("the request has no input")
        self.service.claim(self, sequences)
        if self.options.enable_log_requests:
            logger.info("jax-engine: request %s: %r", self.id, inputs)

    def _checked(self, defaults: SamplingParams, sampling: Sampling) -> SamplingParams:
        fields = dict(sampling)
        if isinstance(n := fields.get("n"), int) and n > self.options.max_n:
            raise too_large(f"n is {n}, and --max-n is {self.options.max_n}")
        limits.check_entries(fields)
        for name in ("stop", "stop_token_ids", "bad_words"):
            self.check_size(name, fields.get(name))
        if (structure := fields.get("structured_outputs")) is not None:
            self.check_size("the schema or grammar", structure)
            if unknown := structure.keys() - _STRUCTURE_FIELDS:
                raise invalid(f"structured_outputs does not support {min(unknown)!r}")
            fields["structured_outputs"] = StructuredOutputsParams(**structure)
        return dataclasses.replace(defaults, **fields)
