"""A checkpoint, as the vectors and matrices that a model's parameter specs ask for."""

import functools
import re
from abc import ABC, abstractmethod
from collections.abc import Container
from dataclasses import dataclass

import jax
import numpy as np

from jax_engine.console import notice
from jax_engine.errors import ModelError
from jax_engine.loaders.containers.tensors import FLOATS, SAME_REVISION, Tensor, Tensors
from jax_engine.loaders.matrices import DenseMatrix, Matrix, ModuleTensors
from jax_engine.loaders.quantization.scheme import Scheme
from jax_engine.models_flax.context import BuildContext, Layouts
from jax_engine.models_flax.params.specs import Form, MatrixSpec, VectorSpec
from jax_engine.models_flax.spec import ModelSpec
from jax_engine.pallas_kernels.attention.xla import XlaAttention
from jax_engine.pallas_kernels.matmul.xla import XlaMatmul

# For 8-bit attention. The keys' and values' scales are used if the KV cache is in FP8.
_ATTENTION_SCALES = re.compile(
    r"\.([qkv]|kv|prob)_(scale|zero_point)$|\.output_(scale|zero_point)$"
)


class UnknownTensorError(ModelError):
    """A tensor has no place in the model."""

    def __init__(self, message: str, name: str = "") -> None:
        super().__init__(message)
        self.name = name


class Checkpoint(ABC):
    """A source of weights. `spec` has the module names that it uses."""

    def __init__(self, spec: ModelSpec, layout: Layouts) -> None:
        self.spec, self.layout = spec, layout

    @abstractmethod
    def matrix(self, name: str, shape: tuple[int, ...], form: Form) -> Matrix: ...

    @abstractmethod
    def vector(self, name: str, shape: tuple[int, ...]) -> Tensor: ...

    def cache_scale(self, name: str, heads: int) -> Tensor | None:
        return None

    def check_all_used(self) -> None:  # noqa: B027
        """Refuses a tensor that the model has not asked for."""


@dataclass(frozen=True)
class Contents:
    """The matrices and vectors that a model needs, checked and not yet read."""

    matrices: dict[str, Matrix]
    vectors: dict[str, Tensor | None]  # None is an optional one that is absent.

    @functools.cached_property
    def names(self) -> set[str]:
        return {*self.matrices, *self.vectors}

    def only(self, name: str) -> "Contents":
        if name in self.matrices:
            return Contents({name: self.matrices[name]}, {})
        return Contents({}, {name: self.vectors[name]})


def naming_context(layouts: Layouts) -> BuildContext:
    """For a model that names every tensor, FP8 KV cache scales included. Its kernels never run."""
    dtype = np.dtype("float32")
    attention = XlaAttention(dtype=dtype, page_size=1, head_dim=1, scale=1, codes="fp8")
    return BuildContext(
        tp_size=1, matmul=XlaMatmul(dtype=dtype), attention=attention, layouts=layouts
    )


def find_contents(
    params: object, checkpoint: Checkpoint, only: Container[str] | None = None
) -> Contents:
    """`params` is a model, or any other tree of parameter specs."""
    contents = Contents({}, {})
    for param in jax.tree.leaves(params):
        for source, name in ((each, name) for each in param.sources for name in each.names):
            if param.role == "adapter" or (only is not None and name not in only):
                continue
            if isinstance(param, MatrixSpec):
                contents.matrices[name] = checkpoint.matrix(name, source.shape, source.form)
            elif isinstance(param, VectorSpec) and param.is_optional:
                contents.vectors[name] = checkpoint.cache_scale(name, source.shape[0])
            elif isinstance(param, VectorSpec):
                contents.vectors[name] = checkpoint.vector(name, source.stored or source.shape)
    checkpoint.check_all_used()
    return contents


class StoredCheckpoint(Checkpoint):
    """Weights from named tensors, dense or in a quantization format."""

    def __init__(
        self,
        spec: ModelSpec,
        tensors: Tensors,
        scheme: Scheme | None,
        *,
        may_hold_more: bool = False,  # Modules beside the model, such as a trainer's value head.
    ) -> None:
        layout = functools.cache(lambda x: scheme.stored_layout(x, tensors) if scheme else None)
        super().__init__(spec, layout)
        self.tensors, self.scheme, self._may_hold_more = tensors, scheme, may_hold_more

    def matrix(self, name: str, shape: tuple[int, ...], form: Form) -> Matrix:
        module = ModuleTensors(self.tensors, name, *shape)
        if self.scheme is not None and (layout := self.layout(name)):
            return self.scheme.open(module, layout)
        if not module.has("weight"):
            self._explain_absence(name)
        stored = self.tensors.find(f"{name}.weight").shape
        is_padded = form == "table" and stored[1:] == shape[1:] and stored[0] > shape[0]
        shape = stored if is_padded else shape[::-1] if form == "transposed" else shape
        return DenseMatrix(module.take("weight", shape), form == "transposed")

    def vector(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return self.tensors.take(name, shape)

    def cache_scale(self, name: str, heads: int) -> Tensor | None:
        attention, _, own = name.rpartition(".")
        projection = f"{attention}.{own[0]}_proj"
        spellings = (
            name,
            f"{projection}.{own}",
            f"{projection}.output_scale",
            f"{attention}.kv_scale",
        )
        found = next(filter(self.tensors.__contains__, spellings), None)
        shapes = (), (1,), (heads,), (heads, 1, 1)
        return None if found is None else self.tensors.take(found, *shapes)

    def check_all_used(self) -> None:
        own, others = {name.partition(".")[0] for name in self.tensors.used}, set()
        for name, tensor in self.tensors.by_name.items():
            if name in self.tensors.used or _ATTENTION_SCALES.search(name):
                continue
            if self._may_hold_more and (root := name.partition(".")[0]) not in own:
                others.add(root)
                continue
            # Quantizers write biases and zero points of zero where the model has none.
            if (
                name.endswith((".bias", "_zero_point"))
                and not self.tensors.take(name, dtypes=[*FLOATS, "int8", "float8_e4m3fn"])[()].any()
            ):
                continue
            raise UnknownTensorError(
                f"the checkpoint has tensor {name} (in {tensor.file.name}), which config.json does "
                f"not explain: {SAME_REVISION}",
                name,
            )
        if others:
            notice(
                f"the checkpoint's {', '.join(sorted(others))} is left out: it is no part of the "
                "model that config.json describes"
            )

    def _explain_absence(self, module: str) -> None:
        if f"{module}.base_layer.weight" in self.tensors:
            raise ModelError(
                f"the checkpoint has an adapter within {module}: save the model that PEFT's "
                "merge_and_unload() gives, or the adapter alone"
            )
        for other in self.tensors.by_name:
            if other.startswith(f"{module}.") and not other.endswith(".bias"):
                is_flax = other.removesuffix(".value").endswith((".kernel", ".embedding"))
                advice = "give a weight_mapping" if is_flax else "check its quantization_config"
                raise UnknownTensorError(
                    f"the checkpoint lacks tensor {module}.weight and has {other}, which "
                    f"config.json does not explain: {advice}",
                    other,
                )
