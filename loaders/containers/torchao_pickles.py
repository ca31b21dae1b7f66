"""torchao pickles its weights as tensor subclasses. Inert stand-ins take their attributes.

So torchao need not be installed, none of its code runs, and classes that it has dropped still load.
"""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from jax_engine.errors import ModelError

_WRAPPERS = {
    "AffineQuantizedTensor": "tensor_impl",
    "LinearActivationQuantizedTensor": "original_weight_tensor",
}
_LAYOUTS = (
    "Int8Tensor",
    "Int4Tensor",
    "Int4TilePackedTo4dTensor",
    "PlainAQTTensorImpl",
    "TensorCoreTiledAQTTensorImpl",
)
_OLDER_NAMES = {"int_data": "qdata", "packed_weight": "qdata"}


class _Setting:
    """Stands in for any torchao class that is not a tensor."""

    def __init__(self, *_: Any) -> None: ...


def stand_ins(names: Iterable[str]) -> list[Any]:
    """A class and its full name, for each of `names` that is torchao's."""
    import torch

    def stand_in(name: str) -> type:
        if not name.endswith(("Tensor", "TensorImpl")):
            return type(name, (_Setting,), {})
        # torch wants this method of a subclass, and nothing calls it.
        return type(name, (torch.Tensor,), {"__torch_dispatch__": classmethod(_Setting)})

    return [(stand_in(n.rpartition(".")[2]), n) for n in names if n.startswith("torchao.")]


def flatten(tensors: Mapping[str, Any], path: Path) -> Iterator[tuple[str, Any]]:
    """Plain tensors, under the names that torchao gives them in safetensors."""
    import torch

    for name, tensor in tensors.items():
        if type(tensor) in (torch.Tensor, torch.nn.Parameter):
            yield name, tensor
            continue
        while (kind := type(tensor).__name__) in _WRAPPERS:
            tensor = vars(tensor)[_WRAPPERS[kind]]
        if kind not in _LAYOUTS:
            raise ModelError(
                f"tensor {name} in {path} is a {kind}, which is not supported; "
                f"these are: {', '.join(_LAYOUTS)}"
            )
        module, _, parameter = name.rpartition(".")
        for part, value in vars(tensor).items():
            if isinstance(value, torch.Tensor):
                yield f"{module}._{parameter}_{_OLDER_NAMES.get(part, part)}", value
