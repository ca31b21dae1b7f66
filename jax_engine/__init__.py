"""An LLM inference engine on JAX. Everything that is not exported here is private."""

import importlib
from typing import TYPE_CHECKING

from jax_engine.errors import (
    EngineDeadError,
    InvalidInputError,
    JaxEngineError,
    ModelError,
    OutOfMemoryError,
    PromptTooLongError,
)
from jax_engine.inputs.prompt_types import TextPrompt, TokensPrompt
from jax_engine.lora_request import LoRARequest
from jax_engine.options import EngineOptions
from jax_engine.outputs import (
    CompletionOutput,
    ForwardOutput,
    Logprob,
    PoolingOutput,
    PoolingRequestOutput,
    RequestOutput,
)
from jax_engine.pooling_params import PoolerConfig, PoolingParams
from jax_engine.sampling_params import SamplingParams, StructuredOutputsParams
from jax_engine.version import __version__ as __version__
from jax_engine.weight_rule import WeightRule

if TYPE_CHECKING:
    from jax_engine.api.async_llm import AsyncLLM
    from jax_engine.api.llm import LLM
    from jax_engine.engine.output_stream import OutputStream
    from jax_engine.models_flax.plugins import ModelFamily, register_model
    from jax_engine.tools.convert import convert
    from jax_engine.tools.doctor import doctor
    from jax_engine.tools.plan.report import plan

__all__ = [
    "LLM",
    "AsyncLLM",
    "CompletionOutput",
    "EngineDeadError",
    "EngineOptions",
    "ForwardOutput",
    "InvalidInputError",
    "JaxEngineError",
    "LoRARequest",
    "Logprob",
    "ModelError",
    "ModelFamily",
    "OutOfMemoryError",
    "OutputStream",
    "PoolerConfig",
    "PoolingOutput",
    "PoolingParams",
    "PoolingRequestOutput",
    "PromptTooLongError",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "WeightRule",
    "convert",
    "doctor",
    "plan",
    "register_model",
]
# Most of these bring in JAX, which takes seconds that `--help` should not.
_LAZY = {
    "LLM": "api.llm",
    "AsyncLLM": "api.async_llm",
    "OutputStream": "engine.output_stream",
    "ModelFamily": "models_flax.plugins",
    "register_model": "models_flax.plugins",
    "convert": "tools.convert",
    "doctor": "tools.doctor",
    "plan": "tools.plan.report",
}


def __getattr__(name: str) -> object:
    if name in _LAZY:
        return getattr(importlib.import_module(f"jax_engine.{_LAZY[name]}"), name)
    raise AttributeError(f"module 'jax_engine' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
