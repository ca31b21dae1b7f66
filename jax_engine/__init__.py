"""An LLM inference engine on JAX. Everything that is not exported here is private."""

import importlib
from typing import TYPE_CHECKING

from jax_engine.errors import InvalidInputError, JaxEngineError, ModelError, OutOfMemoryError
from jax_engine.options import EngineOptions
from jax_engine.outputs import CompletionOutput, Logprob, RequestOutput
from jax_engine.sampling_params import SamplingParams, StructuredOutputsParams
from jax_engine.text.prompt_types import TextPrompt, TokensPrompt

if TYPE_CHECKING:
    from jax_engine.llm import LLM

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "CompletionOutput",
    "EngineOptions",
    "InvalidInputError",
    "JaxEngineError",
    "Logprob",
    "ModelError",
    "OutOfMemoryError",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
]


def __getattr__(name: str) -> object:
    # LLM brings in JAX, which takes seconds that `--help` should not.
    if name == "LLM":
        return importlib.import_module("jax_engine.llm").LLM
    raise AttributeError(f"module 'jax_engine' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
