"""A model with its drafter and its vision tower, each of which has a checkpoint of its own.

A part's names begin with its field of `ModelSpec` and a colon, so that none is in two of them.
"""

import dataclasses
from typing import Any

from jax_engine.loaders.checkpoint import Checkpoint
from jax_engine.loaders.containers.tensors import Tensor
from jax_engine.loaders.matrices import Matrix
from jax_engine.models_flax.params.specs import Form
from jax_engine.models_flax.spec import ModelSpec
from jax_engine.pallas_kernels.matmul.quantization import Quantization


def joint_spec(model: ModelSpec, **parts: Any) -> ModelSpec:
    for field, part in parts.items():
        names = part.names
        names = dataclasses.replace(
            names, body=f"{field}:{names.body}", head=f"{field}:{names.head}"
        )
        own: dict[str, Any] = {field: dataclasses.replace(part, names=names)}
        model = dataclasses.replace(model, **own)
    return model


def split_name(name: str) -> tuple[str, str]:
    """The part, or "" for the model itself, and the name within it."""
    part, _, own = name.partition(":")
    return (part, own) if own and part in ("drafter", "vision") else ("", name)


class JointCheckpoint(Checkpoint):
    """Sends each name to the checkpoint that has it."""

    def __init__(self, model: Checkpoint, **parts: Checkpoint) -> None:
        specs = {field: part.spec for field, part in parts.items()}
        super().__init__(joint_spec(model.spec, **specs), self._layout)
        self._parts = {"": model, **parts}
        self._unchecked = {""}

    def matrix(self, name: str, shape: tuple[int, ...], form: Form) -> Matrix:
        part, own = split_name(name)
        self._unchecked.add(part)
        return self._parts[part].matrix(own, shape, form)

    def vector(self, name: str, shape: tuple[int, ...]) -> Tensor:
        part, own = split_name(name)
        return self._parts[part].vector(own, shape)

    def cache_scale(self, name: str, heads: int) -> Tensor | None:
        part, own = split_name(name)
        return self._parts[part].cache_scale(own, heads)

    def check_all_used(self) -> None:
        """A tower that does not fit is left out whole."""
        for part in sorted(self._unchecked):
            self._parts[part].check_all_used()

    def _layout(self, name: str) -> Quantization | None:
        part, own = split_name(name)
        return self._parts[part].layout(own)
