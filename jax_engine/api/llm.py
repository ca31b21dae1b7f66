"""The offline interface."""

import contextlib
import os
import time
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import Any, Self, TypeVar

from jax.sharding import Mesh

from jax_engine.api.base import Adapters, LoadedModel, Params, as_list
from jax_engine.console import progress_bar
from jax_engine.engine.driver import Driver
from jax_engine.inputs.chat import template_options
from jax_engine.inputs.prompt_types import Conversation, EncodedPrompt, Prompt
from jax_engine.inputs.prompts import one_for_each, with_salt
from jax_engine.outputs import ForwardOutput, PoolingRequestOutput, RequestOutput
from jax_engine.requests.call import Progress
from jax_engine.requests.generation.request import GenerationRequest
from jax_engine.requests.interface import Request, set_priority
from jax_engine.requests.pooling import calls as pooling
from jax_engine.utils.display import Results, Tabular
from jax_engine.weight_rule import WeightMapping

Output = TypeVar("Output", bound=Tabular)


class LLM(LoadedModel):
    """A model, loaded from a hub name or a folder. The options are those of `EngineOptions`.

    With `mesh`, the model is split over all of its devices.
    """

    def __init__(
        self, model: str | os.PathLike[str], *, mesh: Mesh | None = None, **options: Any
    ) -> None:
        self._driver = Driver(self._load(model, mesh, options))

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        priority: Sequence[int] | None = None,
        lora_request: Adapters = None,
    ) -> list[RequestOutput]:
        """Completes each prompt. All are checked before any runs; results keep their order."""
        encode = self._factory.encoder.encode
        requests = self._prepare(as_list(prompts), encode, sampling_params, lora_request)
        if priority is not None:
            priorities = one_for_each(requests, priority, "priorities")
            for request, own in zip(requests, priorities, strict=True):
                set_priority(request, own)
        return self._finish(requests, use_tqdm)

    def chat(
        self,
        messages: Conversation | Iterable[Conversation],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        chat_template: str | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        split_special_tokens: bool = False,
        cache_salt: str | None = None,
        lora_request: Adapters = None,
    ) -> list[RequestOutput]:
        """Answers one conversation, or each of many."""
        options = template_options(
            chat_template,
            add_generation_prompt,
            continue_final_message,
            tools,
            chat_template_kwargs,
        )
        encoder = self._factory.encoder

        def encode(each: object) -> EncodedPrompt:
            text = encoder.render_chat(each, options, split_special_tokens=split_special_tokens)
            return encoder.encode(with_salt(text, cache_salt), add_special_tokens=False)

        items = as_list(messages)
        conversations = items if items and isinstance(items[0], list | tuple) else [items]
        requests = self._prepare(conversations, encode, sampling_params, lora_request)
        return self._finish(requests, use_tqdm)

    def stream(
        self,
        prompts: Prompt | Iterable[Prompt] | Conversation,
        sampling_params: Params = None,
        *,
        cache_salt: str | None = None,
        lora_request: Adapters = None,
    ) -> Generator[RequestOutput, None, None]:
        """Yields the output for prompts, or for one conversation, as it is made.

        Each item holds only the text, tokens and logprobs that are new. Closing or dropping the
        iterator aborts what is left.
        """
        requests = self._prepare_any(prompts, sampling_params, cache_salt, lora_request)
        steps = self._run(requests, stream=True)
        return (output for progress in steps for output in progress.outputs)

    def forward(
        self,
        prompts: Prompt | Iterable[Prompt],
        *,
        logits: bool = False,
        hidden_states: Sequence[int] = (),
        start: int | Sequence[int] = 0,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
    ) -> list[ForwardOutput]:
        """Each prompt's log-probabilities as an array, from position `start` on.

        `hidden_states` has layers, numbered as in transformers: 0 is the embeddings, and -1 is the
        final norm's output. All but that one must be in the engine's `hidden_state_layers`.
        """
        wanted = {"logits": logits, "hidden_states": hidden_states}
        return self._finish(self._prepare_forward(prompts, start, lora_request, **wanted), use_tqdm)

    def embed(
        self,
        prompts: Prompt | Iterable[Prompt],
        *,
        pooling_params: pooling.Params = None,
        truncate_prompt_tokens: int | None = None,
        prompt_name: str | None = None,
        use_tqdm: bool = True,
    ) -> list[PoolingRequestOutput]:
        """A vector for each prompt, in `outputs.embedding`."""
        return self.encode(
            prompts,
            pooling_params,
            pooling_task="embed",
            truncate_prompt_tokens=truncate_prompt_tokens,
            prompt_name=prompt_name,
            use_tqdm=use_tqdm,
        )

    def classify(
        self,
        prompts: Prompt | Iterable[Prompt],
        *,
        pooling_params: pooling.Params = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
    ) -> list[PoolingRequestOutput]:
        """Each label's probability for each prompt, in `outputs.probs`."""
        return self.encode(
            prompts,
            pooling_params,
            pooling_task="classify",
            truncate_prompt_tokens=truncate_prompt_tokens,
            use_tqdm=use_tqdm,
        )

    def reward(
        self,
        prompts: Prompt | Iterable[Prompt],
        *,
        pooling_params: pooling.Params = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
    ) -> list[PoolingRequestOutput]:
        """A classifier's raw score, or a row for each token or step, in `outputs.data`."""
        requests = pooling.reward_requests(
            self._pooling, as_list(prompts), pooling_params, truncate_prompt_tokens
        )
        return self._finish(requests, use_tqdm)

    def score(
        self,
        queries: str | Iterable[str],
        documents: str | Iterable[str],
        *,
        pooling_params: pooling.Params = None,
        truncate_prompt_tokens: int | None = None,
        chat_template: str | None = None,
        use_tqdm: bool = True,
    ) -> list[PoolingRequestOutput]:
        """How well each document answers the one query, or its own, in `outputs.score`."""
        scoring = pooling.ScoreCall(self._pooling, as_list(queries), as_list(documents))
        requests = scoring.requests(pooling_params, truncate_prompt_tokens, chat_template)
        return scoring.scores(self._finish(requests, use_tqdm))

    def encode(
        self,
        prompts: Prompt | Iterable[Prompt],
        pooling_params: pooling.Params = None,
        *,
        pooling_task: str | None = None,
        truncate_prompt_tokens: int | None = None,
        prompt_name: str | None = None,
        use_tqdm: bool = True,
    ) -> list[PoolingRequestOutput]:
        """Any of `supported_tasks`, in `outputs.data`. By default it is the model's own."""
        arguments = pooling_task, as_list(prompts), pooling_params, truncate_prompt_tokens
        requests = pooling.prepare(self._pooling, *arguments, prompt_name=prompt_name)
        return self._finish(requests, use_tqdm)

    def warmup(self) -> None:
        """Compiles every program now, so that no request waits for the compiler."""
        if not self._options.enforce_eager:
            with self._driver.turn():  # Raises if closed. The lock is not held while compiling.
                runner = self._runner
            runner.warm_up()

    def reset_prefix_cache(self) -> bool:
        with self._driver.turn() as engine:
            engine.reset_prefix_cache()
        return True

    def update_weights(self, source: Any, *, mapping: WeightMapping | None = None) -> None:
        """Replaces the weights that `source` has, once the open requests have ended.

        It is a mapping from names to arrays, an iterable of such mappings or of pairs, a Flax or
        torch module, or a folder. The values are copied. Names and layouts are Hugging Face's,
        unless `mapping` is "flax", "tunix", "maxtext" or a list of `WeightRule`s.
        """
        self._driver.when_idle(self._weights.update(source, mapping))

    def sleep(self, level: int = 1) -> None:
        """Frees the devices. Level 1 keeps the weights on the host, and level 2 drops them."""
        self._driver.when_idle(self._weights.sleep(level))

    def wake_up(self) -> None:
        self._driver.when_idle(self._weights.wake_up)

    def close(self) -> None:
        """Frees the device's memory. A follower first replays steps until the leader closes."""
        self._driver.close()
        try:
            if self._member is not None:
                self._member.close()
        finally:
            self._runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(
        self, requests: Sequence[Request[Any]], *, stream: bool
    ) -> Generator[Progress, None, None]:
        steps = self._driver.run(requests, stream=stream)
        if self._member is None:
            return steps
        with self._driver.turn() as engine:
            engine.check_ready()  # A follower would wait for outputs that never come.
            return self._member.sync_call(requests, steps)

    def _finish(self, requests: Sequence[Request[Output]], use_tqdm: bool) -> list[Output]:
        results: dict[str, Output] = {}
        generates = any(isinstance(each, GenerationRequest) for each in requests[:1])
        tokens, start = 0, time.perf_counter()
        with (
            contextlib.closing(self._run(requests, stream=False)) as steps,
            progress_bar(
                "Generating" if generates else "Processing",
                len(requests),
                show=use_tqdm,
                unit="prompt",
                miniters=0,
            ) as bar,
        ):
            for progress in steps:
                results.update((output.request_id, output) for output in progress.outputs)
                tokens += progress.new_tokens
                if generates:
                    rate = tokens / (time.perf_counter() - start)
                    bar.set_postfix_str(f"{rate:.1f} tokens/s", refresh=False)
                bar.update(len(progress.outputs))
        return Results(results[request.request_id] for request in requests)
