"""The interface for asyncio."""

import asyncio
import contextlib
import functools
import math
import os
import weakref
from collections.abc import (
    AsyncGenerator,
    Callable,
    Collection,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from typing import Any, Self, TypeVar

from jax.sharding import Mesh

from jax_engine.api.base import Adapters, LoadedModel, Params, as_list
from jax_engine.config.info import EngineStats
from jax_engine.distributed.replay import Leader
from jax_engine.engine.output_stream import Mailbox, OutputStream, extend, snapshot
from jax_engine.engine.thread import EngineThread, Subscription
from jax_engine.errors import InvalidInputError
from jax_engine.inputs.chat import template_options
from jax_engine.inputs.prompt_types import Conversation, Prompt
from jax_engine.inputs.prompts import naming_prompt
from jax_engine.lora_request import LoRARequest
from jax_engine.outputs import ForwardOutput, PoolingRequestOutput, RequestOutput
from jax_engine.requests.call import Call
from jax_engine.requests.generation.factory import GenerationFactory
from jax_engine.requests.generation.request import GenerationRequest
from jax_engine.requests.grammar.builder import GrammarBuilder
from jax_engine.requests.interface import Request, set_priority
from jax_engine.requests.pooling import calls as pooling
from jax_engine.sampling_params import SamplingParams, StructuredOutputsParams
from jax_engine.utils import checks
from jax_engine.utils.deadlines import DeadlineIterator
from jax_engine.utils.threads import SplitExecutor, is_large
from jax_engine.weight_rule import WeightMapping

T = TypeVar("T")

_CLOSED = "this AsyncLLM is closed"
_SECONDS_TO_STOP = 30


class AsyncLLM(LoadedModel):
    """`LLM` for asyncio. The constructor blocks while the model loads.

    If a step raises, or runs for longer than `step_timeout` seconds, the engine is dead: open and
    later calls raise `EngineDeadError`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        mesh: Mesh | None = None,
        step_timeout: float | None = None,
        **options: Any,
    ) -> None:
        checks.optional(checks.number(0, math.inf, open_below=True))("step_timeout", step_timeout)
        self._thread = EngineThread(self._load(model, mesh, options), step_timeout)
        self._input_threads = SplitExecutor(16, "prepare", niceness=0)
        self._masks = SplitExecutor(4, "masks", niceness=3)
        self._step_timeout = step_timeout
        self._builder: GrammarBuilder | None = None
        if isinstance(factory := self._requests, GenerationFactory) and factory.grammars:
            factory.mask_threads, self._builder = self._masks, GrammarBuilder(factory.grammars)
            weakref.finalize(self, self._builder.close)
        self._aborters: dict[str, set[Callable[[], None]]] = {}
        weakref.finalize(self, self._thread.end, _CLOSED)
        if isinstance(self._member, Leader):
            self._member.group.on_failure = self._thread.end
            self._thread.on_stuck = self._member.group.fail
        elif self._member is not None:
            self._thread.end("only rank 0 takes requests; on this rank, close() follows it")

    async def generate(
        self,
        prompt: Prompt | Conversation,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        priority: int = 0,
        lora_request: LoRARequest | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yields all of one request's output so far, each time that it has grown."""
        with await self.submit(
            prompt, sampling_params, request_id, priority=priority, lora_request=lora_request
        ) as stream:
            if len(stream.request_ids) != 1:
                raise InvalidInputError("generate takes one prompt; submit takes many")
            yield snapshot(whole := await anext(stream))
            async for more in stream:
                extend(whole, more)
                yield snapshot(whole)

    async def submit(
        self,
        prompts: Prompt | Iterable[Prompt] | Conversation,
        sampling_params: Params = None,
        request_id: str | None = None,
        *,
        add_special_tokens: bool = True,
        truncate_prompt_tokens: int | None = None,
        cache_salt: str | None = None,
        priority: int = 0,
        on_output: Callable[[RequestOutput], None] | None = None,
        lora_request: Adapters = None,
    ) -> OutputStream[RequestOutput]:
        """Checks all the prompts, starts them, and returns the stream of their deltas.

        `on_output` sees each step's output as it arrives, even if the stream is not being read.
        """
        prepare = functools.partial(
            self._prepare_any,
            prompts,
            sampling_params,
            cache_salt,
            lora_request,
            add_special_tokens=add_special_tokens,
            keep_last=truncate_prompt_tokens,
        )
        return await self._start(
            prepare, (prompts, sampling_params), priority, request_id, on_output
        )

    async def render_chat(
        self,
        messages: Conversation,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        split_special_tokens: bool = False,
    ) -> str:
        """The prompt that `LLM.chat` would use. Submit it with `add_special_tokens=False`."""
        options = template_options(
            chat_template,
            add_generation_prompt,
            continue_final_message,
            tools,
            chat_template_kwargs,
        )
        render = functools.partial(
            self._prompts.render_chat, messages, options, split_special_tokens=split_special_tokens
        )
        return await self._off_the_loop(render, (messages, tools))

    async def encode(
        self,
        prompts: Prompt | Iterable[Prompt],
        pooling_params: pooling.Params = None,
        *,
        pooling_task: str | None = None,
        truncate_prompt_tokens: int | None = None,
        prompt_name: str | None = None,
        priority: int = 0,
    ) -> list[PoolingRequestOutput]:
        """The pooling methods work as `LLM`'s do. Cancelling one aborts its requests."""
        arguments = pooling_task, as_list(prompts), pooling_params, truncate_prompt_tokens
        prepare = functools.partial(
            pooling.prepare, self._pooling, *arguments, prompt_name=prompt_name
        )
        return await self._pool(prepare, arguments[1], priority)

    async def embed(
        self, prompts: Prompt | Iterable[Prompt], **options: Any
    ) -> list[PoolingRequestOutput]:
        return await self.encode(prompts, pooling_task="embed", **options)

    async def classify(
        self, prompts: Prompt | Iterable[Prompt], **options: Any
    ) -> list[PoolingRequestOutput]:
        return await self.encode(prompts, pooling_task="classify", **options)

    async def reward(
        self,
        prompts: Prompt | Iterable[Prompt],
        *,
        pooling_params: pooling.Params = None,
        truncate_prompt_tokens: int | None = None,
        priority: int = 0,
    ) -> list[PoolingRequestOutput]:
        arguments = self._pooling, as_list(prompts), pooling_params, truncate_prompt_tokens
        return await self._pool(lambda: pooling.reward_requests(*arguments), arguments[1], priority)

    async def score(
        self,
        queries: str | Iterable[str],
        documents: str | Iterable[str],
        *,
        pooling_params: pooling.Params = None,
        truncate_prompt_tokens: int | None = None,
        chat_template: str | None = None,
        priority: int = 0,
    ) -> list[PoolingRequestOutput]:
        scoring = pooling.ScoreCall(self._pooling, as_list(queries), as_list(documents))
        results = await self._pool(
            lambda: scoring.requests(pooling_params, truncate_prompt_tokens, chat_template),
            scoring.queries + scoring.documents,
            priority,
        )
        return scoring.scores(results)

    async def forward(
        self,
        prompts: Prompt | Iterable[Prompt],
        *,
        logits: bool = False,
        hidden_states: Sequence[int] = (),
        start: int | Sequence[int] = 0,
        priority: int = 0,
        lora_request: Adapters = None,
    ) -> list[ForwardOutput]:
        wanted = {"logits": logits, "hidden_states": hidden_states}
        prepare = functools.partial(self._prepare_forward, prompts, start, lora_request, **wanted)
        return await self._pool(prepare, prompts, priority)

    async def add_lora(self, lora_request: LoRARequest) -> bool:
        """Reads and checks an adapter now. Otherwise its first request does."""
        await self._off_the_loop(lambda: self._loras.get(lora_request))
        return True

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Ends the calls that were given these ids. An id that is not open is ignored."""
        for each in as_list(request_id):
            for abort in list(self._aborters.get(each, ())):
                abort()

    async def warmup(self) -> None:
        """Compiles every program, and does the one-time work of structured output."""
        if not self._options.enforce_eager:
            member, alone = self._member, self._runner.warm_up
            await self._off_the_loop(member.warm_up if isinstance(member, Leader) else alone)
        if (builder := self._builder) is not None:
            # The first grammar indexes the vocabulary, and holds the GIL while it does.
            params = SamplingParams(structured_outputs=StructuredOutputsParams(json_object=True))
            with contextlib.suppress(InvalidInputError):  # Requests that need it get the error.
                settings = await self._off_the_loop(lambda: self._factory.settings(params))
                assert settings.grammar is not None
                await builder.build(settings.grammar)

    async def reset_prefix_cache(self) -> bool:
        self._thread.reset_prefix_cache()
        return True

    async def update_weights(self, source: Any, *, mapping: WeightMapping | None = None) -> None:
        """It works as `LLM`'s does, as do `sleep` and `wake_up`. Later calls wait for it."""
        with contextlib.ExitStack() as stack:
            is_lazy = isinstance(source, Iterable) and not isinstance(source, Collection)
            if is_lazy and not hasattr(source, "state_dict"):
                source = stack.enter_context(DeadlineIterator(source, self._step_timeout))
            task = await self._off_the_loop(lambda: self._weights.update(source, mapping))
            await asyncio.wrap_future(self._thread.when_idle(task))

    async def sleep(self, level: int = 1) -> None:
        await asyncio.wrap_future(self._thread.when_idle(self._weights.sleep(level)))

    async def wake_up(self) -> None:
        await asyncio.wrap_future(self._thread.when_idle(self._weights.wake_up))

    async def check_health(self) -> None:
        """Raises `EngineDeadError`, with the cause, if the engine can serve no more.

        It raises `JaxEngineError` while an update that failed has left the weights incomplete.
        """
        self._thread.check_health()
        if not (self._thread.has_idle_tasks or self.is_sleeping):
            self._weights.check_ready()

    async def tokenize(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """The text may be longer than `max_model_len`."""
        requests = self._requests
        encoder = requests.encoder if isinstance(requests, GenerationFactory) else requests.texts
        return await self._off_the_loop(lambda: encoder.tokenize(text, add_special_tokens), text)

    def get_token_bytes(self, token_id: int) -> bytes:
        """What a token adds to a text, which may be part of a character."""
        return self._factory.token_bytes(token_id)

    @property
    def stats(self) -> EngineStats:
        return self._thread.stats()

    def close(self) -> None:
        """Fails the open calls, and frees the device's memory once the step has ended."""
        self._thread.end(_CLOSED)
        self._input_threads.close()
        if self._builder is not None:
            self._builder.close()
        if self._thread.join(_SECONDS_TO_STOP):
            self._masks.close()
            if self._member is not None:
                self._member.close()
            self._runner.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    async def _off_the_loop(self, work: Callable[[], T], given: object = None) -> T:
        self._thread.check_health()
        return await asyncio.wrap_future(self._input_threads.submit(work, is_slow=is_large(given)))

    async def _pool(
        self, prepare: Callable[[], Sequence[Request[T]]], prompts: object, priority: int
    ) -> list[T]:
        with await self._start(prepare, prompts, priority, None, None) as stream:
            return await stream.finish()

    async def _build_grammars(self, requests: Sequence[Request[Any]]) -> None:
        for index, request in enumerate(requests):
            if isinstance(request, GenerationRequest) and request.grammar and self._builder:
                await self._builder.build(request.grammar)
                with naming_prompt(index):
                    request.grammar.check()

    async def _start(
        self,
        prepare: Callable[[], Sequence[Request[Any]]],
        inputs: object,
        priority: int,
        request_id: str | None,
        on_output: Callable[[Any], None] | None,
    ) -> OutputStream[Any]:
        checks.optional(checks.text)("request_id", request_id)
        was_aborted = asyncio.Event()
        with self._abortable(request_id, was_aborted.set):
            requests = await self._off_the_loop(prepare, inputs)
            await self._build_grammars(requests)
        for request in requests:
            set_priority(request, priority)
        if request_id is not None:
            for index, request in enumerate(requests):
                request.request_id = f"{request_id}-{index}" if len(requests) > 1 else request_id

        mailbox, registered = Mailbox(len(requests), on_output), contextlib.ExitStack()

        def deliver(outputs: Any) -> None:
            mailbox.put(outputs)
            if mailbox.error or not mailbox.open_requests:
                registered.close()

        subscription = Subscription(
            Call(requests, stream=True), asyncio.get_running_loop(), deliver
        )
        abort = functools.partial(self._thread.abort, subscription)
        stream = OutputStream[Any](
            [request.request_id for request in requests], mailbox, abort, owner=self
        )
        if requests:
            self._thread.start(subscription)
            registered.enter_context(self._abortable(request_id, abort))
        if was_aborted.is_set():
            abort()
        return stream

    @contextlib.contextmanager
    def _abortable(self, request_id: str | None, abort: Callable[[], None]) -> Iterator[None]:
        if request_id is None:
            yield
            return
        same_id = self._aborters.setdefault(request_id, set())
        same_id.add(abort)
        try:
            yield
        finally:
            same_id.remove(abort)
            if not same_id:
                del self._aborters[request_id]
