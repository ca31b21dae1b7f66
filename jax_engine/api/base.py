"""What `LLM` and `AsyncLLM` share: the built engine, its properties, and input processing."""

import copy
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from jax.sharding import Mesh

from jax_engine.config.info import EngineInfo, ModelInfo
from jax_engine.engine.build import build
from jax_engine.errors import InvalidInputError
from jax_engine.inputs.prompt_types import EncodedPrompt
from jax_engine.inputs.prompts import check_each, once_per_object, one_for_each, with_salt
from jax_engine.lora_request import LoRARequest
from jax_engine.memory.plan import MemoryPlan
from jax_engine.options import EngineOptions
from jax_engine.requests.forward import ForwardFactory, ForwardRequest
from jax_engine.requests.generation.factory import GenerationFactory, GenerationSettings
from jax_engine.requests.generation.request import GenerationRequest
from jax_engine.requests.pooling import calls as pooling
from jax_engine.requests.pooling.factory import PoolingFactory
from jax_engine.sampling_params import SamplingParams
from jax_engine.utils import checks

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from jax_engine.engine.core import EngineCore

Params = SamplingParams | Sequence[SamplingParams] | None
Adapters = LoRARequest | Sequence[LoRARequest | None] | None


class LoadedModel:
    """The base of `LLM` and `AsyncLLM`."""

    def _load(
        self, model: str | os.PathLike[str], mesh: Mesh | None, options: Mapping[str, Any]
    ) -> "EngineCore":
        if mesh is not None:
            if not isinstance(mesh, Mesh) or mesh.empty:
                checks.refuse("mesh", "a jax.sharding.Mesh of devices", mesh)
            replicas = checks.integer(1)("data_parallel_size", options.get("data_parallel_size", 1))
            if mesh.size % replicas:
                checks.refuse(
                    "data_parallel_size", f"a divisor of mesh's size ({mesh.size})", replicas
                )
            options = {"tensor_parallel_size": (each := mesh.size // replicas), **options}
            if (size := options["tensor_parallel_size"]) != each:
                whole = "the size of mesh" + " over data_parallel_size" * (replicas > 1)
                checks.refuse("tensor_parallel_size", f"{whole} ({each})", size)
        self._options = EngineOptions.from_keywords(**options)
        built = build(checks.path("model", model), self._options, mesh)
        self._config, self._model_info = built.runner.config, built.model_info
        self._prompts, self._requests = built.prompts, built.factory
        self._loras = built.loras
        self._runner, self._weights, self._member = built.runner, built.weights, built.member
        spec = self._config.spec
        kept = *self._config.programs.forward.taps, len(spec.layers)
        self._forwards = ForwardFactory(spec.vocab_size, spec.hidden_size, kept)
        return built.engine

    def get_tokenizer(self) -> "PreTrainedTokenizerBase":
        return self._prompts.require_tokenizer("get_tokenizer")

    def get_default_sampling_params(self) -> SamplingParams:
        """What a call without `sampling_params` uses: the generation config's values."""
        return self._factory.defaults.sampling_params()

    @property
    def supported_tasks(self) -> tuple[str, ...]:
        return self._requests.tasks if isinstance(self._requests, PoolingFactory) else ("generate",)

    @property
    def is_sleeping(self) -> bool:
        return self._weights.is_asleep

    @property
    def max_model_len(self) -> int:
        return self._config.max_model_len

    @property
    def memory_plan(self) -> MemoryPlan:
        return self._config.memory

    @property
    def model_info(self) -> ModelInfo:
        return copy.deepcopy(self._model_info)

    @property
    def info(self) -> EngineInfo:
        config = self._config
        return EngineInfo(
            device=self._runner.mesh.devices.flat[0].device_kind,
            num_devices=config.topology.num_devices,
            dtype=config.context.attention.dtype.name,
            attention_kernel=config.context.attention.name,
            matmul_kernel=config.context.matmul.name,
            block_size=config.cache.page_size,
            max_num_seqs=config.scheduler.max_num_seqs,
            max_num_batched_tokens=config.scheduler.max_num_batched_tokens,
            vocab_size=config.spec.vocab_size,
            data_parallel_size=config.topology.data,
            max_loras=config.context.lora.slots if config.context.lora else 0,
        )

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
        self,
        items: list[Any],
        encode: Callable[[Any], EncodedPrompt],
        params: Params,
        lora_request: Adapters,
    ) -> list[GenerationRequest]:
        if params is None:
            params = self.get_default_sampling_params()

        factory = self._factory
        settings_of = once_per_object(factory.settings)

        def check(item: Any, own: object) -> tuple[EncodedPrompt, GenerationSettings, int]:
            prompt, settings = encode(item), settings_of(own)
            return prompt, settings, factory.max_tokens(prompt, settings.params)

        checked = check_each(check, items, one_for_each(items, params, "sampling_params"))
        adapters = map(
            once_per_object(self._loras.get), one_for_each(items, lora_request, "lora_request")
        )
        return [
            factory.create(*own, adapter) for own, adapter in zip(checked, [*adapters], strict=True)
        ]

    def _prepare_forward(
        self, prompts: Any, start: object, lora_request: Adapters, **wanted: object
    ) -> list[ForwardRequest]:
        items, encoder = as_list(prompts), self._factory.encoder
        adapter_of = once_per_object(self._loras.get)

        def create(item: Any, own: tuple[object, object]) -> ForwardRequest:
            return self._forwards.create(encoder.encode(item), own[0], adapter_of(own[1]), **wanted)

        starts = one_for_each(items, start, "starts")
        adapters = one_for_each(items, lora_request, "lora_request")
        return check_each(create, items, list(zip(starts, adapters, strict=True)))

    def _prepare_any(
        self,
        prompts: Any,
        params: Params,
        cache_salt: str | None,
        lora_request: Adapters,
        **encoding: Any,
    ) -> list[GenerationRequest]:
        """Takes prompts or one conversation. `encoding` goes to `PromptEncoder.encode`."""
        items, encoder = as_list(prompts), self._factory.encoder
        if items and isinstance(items[0], Mapping) and "role" in items[0]:
            items = [encoder.render_chat(items, {"add_generation_prompt": True})]
            encoding["add_special_tokens"] = False
        return self._prepare(
            items,
            lambda item: encoder.encode(with_salt(item, cache_salt), **encoding),
            params,
            lora_request,
        )


def as_list(value: Any) -> list[Any]:
    is_single = isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable)
    return [value] if is_single else list(value)
