"""What each quantization format provides."""

import re
from abc import ABC, abstractmethod

from jax_engine.errors import ModelError
from jax_engine.loaders.containers.tensors import Tensors
from jax_engine.loaders.matrices import Matrix, ModuleTensors
from jax_engine.models_flax.config import Config
from jax_engine.models_flax.spec import ModelSpec
from jax_engine.pallas_kernels.matmul.quantization import Quantization


class Scheme(ABC):
    """A quantization format, like vLLM's QuantizationConfig. Module names are the checkpoint's."""

    method: str  # The value of the `quantization` option that matches it.
    markers: tuple[str, ...]  # A module that has one of these tensors is quantized.

    def __init__(self, settings: Config, spec: ModelSpec) -> None:
        self.settings, self.spec = settings, spec

    @abstractmethod
    def layout(self, module: str) -> Quantization | None:
        """How `module` is quantized, assuming that it is."""

    @abstractmethod
    def open(self, module: ModuleTensors, layout: Quantization) -> Matrix: ...

    def expected_layout(self, module: str) -> Quantization | None:
        """From config.json alone. Quantizers differ in how they list exceptions, so it may err."""
        lists = ("modules_to_not_convert", "ignored_layers", "llm_int8_skip_modules")
        skipped = (name for key in lists for name in self.settings.items(key))
        if not self.is_projection(module) or any(f".{n}." in f".{module}." for n in skipped):
            return None
        return self.layout(module)

    def stored_layout(self, module: str, tensors: Tensors) -> Quantization | None:
        is_quantized = any(f"{module}.{marker}" in tensors for marker in self.markers)
        return self.layout(module) if is_quantized else None

    def prepare(self, tensors: Tensors) -> None:  # noqa: B027  Few formats need it.
        """Turns tensors that are compressed in another way into those that `open` expects."""

    def is_projection(self, module: str) -> bool:
        """Tables, the head and routers are small or sensitive, and usually stay dense."""
        names = self.spec.names
        in_layers = module.startswith(names.body + names.layer.partition("{")[0])
        is_dense = module.endswith(f".{names.router}") or any(
            f".{n}" in module for n in names.dense
        )
        return in_layers and not is_dense


def checked(layout: Quantization) -> Quantization:
    if layout.group_size is not None and layout.group_size % layout.per_word:
        raise ModelError(
            f"groups of {layout.group_size} weights are not supported at {layout.bits} bits: "
            f"their size must be a multiple of {layout.per_word}"
        )
    return layout


def group_size_in(settings: Config, key: str, default: int) -> int | None:
    return None if settings.values.get(key, default) == -1 else settings.size(key, default)


def matches(pattern: str, module: str) -> bool:
    try:
        return re.match(pattern, module) is not None
    except re.error as error:
        raise ModelError(f"the pattern {pattern!r} in config.json is invalid: {error}") from error
