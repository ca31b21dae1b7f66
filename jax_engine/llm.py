"""The offline interface."""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self, TypeVar

from jax_engine import checks
from jax_engine.build import build
from jax_engine.console import progress_bar
from jax_engine.device.memory import MemoryPlan
from jax_engine.driver import Driver
from jax_engine.errors import InvalidInputError
from jax_engine.generating.factory import GenerationFactory
from jax_engine.generating.generation import Generation
from jax_engine.options import EngineOptions
from jax_engine.outputs import PoolingRequestOutput, RequestOutput
from jax_engine.pooling import calls as pooling
from jax_engine.pooling.factory import PoolingFactory
from jax_engine.sampling_params import SamplingParams
from jax_engine.scheduling.jobs import Job
from jax_engine.text.prompt_types import Conversation, EncodedPrompt, Prompt
from jax_engine.text.prompts import check_each, one_for_each

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Output = TypeVar("Output")
Params = SamplingParams | Sequence[SamplingParams] | None


@dataclass(frozen=True, kw_only=True)
class EngineInfo:
    """What the engine settled on."""

    device: str
    num_devices: int
    dtype: str
    attention_kernel: str
    matmul_kernel: str
    block_size: int
    max_num_seqs: int
    max_num_batched_tokens: int
    vocab_size: int


class LLM:
    """A model, loaded from a hub name or a folder. The options are those of `EngineOptions`."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._options = EngineOptions.from_keywords(**options)
        built = build(checks.path("model", model), self._options)
        self._blueprint = built.blueprint
        self._prompts, self._requests = built.prompts, built.factory
        self._runner = built.runner
        self._driver = Driver(built.engine)

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Completes each prompt. All are checked before any runs; results keep their order."""
        encode = self._factory.encoder.encode
        return self._finish(self._prepare(_as_list(prompts), encode, sampling_params), use_tqdm)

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
    ) -> list[RequestOutput]:
        """Answers one conversation, or each of many."""
        if add_generation_prompt is None:
            add_generation_prompt = not continue_final_message
        template_options = {
            "chat_template": chat_template,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            **(chat_template_kwargs or {}),
        }
        encode = functools.partial(self._factory.encoder.encode_chat, **template_options)
        items = _as_list(messages)
        conversations = items if items and isinstance(items[0], list | tuple) else [items]
        return self._finish(self._prepare(conversations, encode, sampling_params), use_tqdm)

    def stream(
        self, prompts: Prompt | Iterable[Prompt] | Conversation, sampling_params: Params = None
    ) -> Generator[RequestOutput, None, None]:
        """Yields the output for prompts, or for one conversation, as it is made.

        Each item holds only the text, tokens and logprobs that are new. Closing or dropping the
        iterator aborts what is left.
        """
        items, encoder = _as_list(prompts), self._factory.encoder
        encode: Callable[[Any], EncodedPrompt] = encoder.encode
        if items and isinstance(items[0], Mapping) and "role" in items[0]:
            items, encode = (
                [items],
                functools.partial(encoder.encode_chat, add_generation_prompt=True),
            )
        steps = self._driver.run(self._prepare(items, encode, sampling_params), stream=True)
        return (output for progress in steps for output in progress.outputs)

    def embed(
        self,
        prompts: Prompt | Iterable[Prompt],
        *,
        pooling_params: pooling.Params = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
    ) -> list[PoolingRequestOutput]:
        """A vector for each prompt, in `outputs.embedding`."""
        return self.encode(
            prompts,
            pooling_params,
            pooling_task="embed",
            truncate_prompt_tokens=truncate_prompt_tokens,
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
        jobs = pooling.reward_jobs(
            self._pooling, _as_list(prompts), pooling_params, truncate_prompt_tokens
        )
        return self._finish(jobs, use_tqdm)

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
        return pooling.score(
            self._pooling,
            _as_list(queries),
            _as_list(documents),
            pooling_params,
            truncate_prompt_tokens,
            chat_template,
            functools.partial(self._finish, use_tqdm=use_tqdm),
        )

    def encode(
        self,
        prompts: Prompt | Iterable[Prompt],
        pooling_params: pooling.Params = None,
        *,
        pooling_task: str | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
    ) -> list[PoolingRequestOutput]:
        """Any of `supported_tasks`, in `outputs.data`. By default it is the model's own."""
        factory = self._pooling
        task = factory.default_task if pooling_task is None else pooling_task
        jobs = pooling.prepare(
            factory, task, _as_list(prompts), pooling_params, truncate_prompt_tokens
        )
        return self._finish(jobs, use_tqdm)

    def warmup(self) -> None:
        """Compiles every program now, so that no request waits for the compiler."""
        if not self._options.enforce_eager:
            with self._driver.turn():
                table = self._runner.table
            table.compile_all()

    def reset_prefix_cache(self) -> bool:
        with self._driver.turn() as engine:
            engine.scheduler.pool.forget_all()
        return True

    def get_tokenizer(self) -> "PreTrainedTokenizerBase":
        return self._prompts.require_tokenizer("get_tokenizer")

    def get_default_sampling_params(self) -> SamplingParams:
        """What a call without `sampling_params` uses: the generation config's values."""
        return self._factory.defaults.sampling_params()

    @property
    def supported_tasks(self) -> tuple[str, ...]:
        return self._requests.tasks if isinstance(self._requests, PoolingFactory) else ("generate",)

    @property
    def max_model_len(self) -> int:
        return self._blueprint.limits.max_model_len

    @property
    def memory_plan(self) -> MemoryPlan:
        return self._blueprint.memory

    @property
    def info(self) -> EngineInfo:
        parts, limits, mesh = (
            self._blueprint.parts,
            self._blueprint.limits,
            self._blueprint.programs.mesh,
        )
        return EngineInfo(
            device=mesh.devices.flat[0].device_kind,
            num_devices=mesh.size,
            dtype=parts.attention.dtype.name,
            attention_kernel=parts.attention.name,
            matmul_kernel=parts.matmul.name,
            block_size=limits.page_size,
            max_num_seqs=limits.max_seqs,
            max_num_batched_tokens=limits.max_tokens,
            vocab_size=parts.spec.vocab_size,
        )

    def close(self) -> None:
        """Gives the device's memory back."""
        self._driver.close()
        self._runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _factory(self) -> GenerationFactory:
        if isinstance(self._requests, PoolingFactory):
            raise InvalidInputError(
                f"this model pools and cannot generate: use {pooling.methods_of(self._requests)}"
            )
        return self._requests

    @property
    def _pooling(self) -> PoolingFactory:
        if isinstance(self._requests, GenerationFactory):
            raise InvalidInputError(
                "this model generates and has no pooler: load it with runner='pooling' to embed"
            )
        return self._requests

    def _prepare(
        self, items: list[Any], encode: Callable[[Any], EncodedPrompt], params: Params
    ) -> list[Generation]:
        if params is None:
            params = self.get_default_sampling_params()

        def check(item: Any, own: object) -> tuple[Any, ...]:
            prompt = encode(item)
            return prompt, *self._factory.check(own, prompt)

        checked = check_each(check, items, one_for_each(items, params, "sampling_params"))
        return [self._factory.create(*arguments) for arguments in checked]

    def _finish(self, jobs: Sequence[Job[Output]], use_tqdm: bool) -> list[Output]:
        results: dict[str, Output] = {}
        generates = isinstance(self._requests, GenerationFactory)
        tokens, start = 0, time.perf_counter()
        with (
            contextlib.closing(self._driver.run(jobs, stream=False)) as steps,
            progress_bar(
                "Generating" if generates else "Pooling",
                len(jobs),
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
        return [results[job.request_id] for job in jobs]


def _as_list(value: Any) -> list[Any]:
    is_single = isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable)
    return [value] if is_single else list(value)
