"""A drafter's checkpoint, beside its target's. Its names get a prefix, so that none is in both."""

import dataclasses
from typing import Any

import numpy as np

from jax_engine.errors import ModelError
from jax_engine.loaders.checkpoint import Checkpoint
from jax_engine.loaders.containers.tensors import Tensor, Tensors
from jax_engine.loaders.matrices import Matrix
from jax_engine.models_flax.context import Layouts
from jax_engine.models_flax.drafters.eagle3 import HEAD_ROWS, Eagle3Spec
from jax_engine.models_flax.drafters.mtp import MtpSpec
from jax_engine.models_flax.params.specs import Form
from jax_engine.models_flax.spec import ModelSpec

_PREFIX = "drafter:"


def joint_spec(target: ModelSpec, drafter: Any) -> ModelSpec:
    names = drafter.names
    names = dataclasses.replace(names, body=_PREFIX + names.body, head=_PREFIX + names.head)
    return dataclasses.replace(target, drafter=dataclasses.replace(drafter, names=names))


def joint_layouts(target: Layouts, drafter: Layouts) -> Layouts:
    return lambda name: (drafter if name.startswith(_PREFIX) else target)(
        name.removeprefix(_PREFIX)
    )


class JointCheckpoint(Checkpoint):
    """Sends each name to the checkpoint that has it."""

    def __init__(self, target: Checkpoint, drafter: Checkpoint) -> None:
        spec = joint_spec(target.spec, drafter.spec)
        super().__init__(spec, joint_layouts(target.layout, drafter.layout))
        self._target, self._drafter = target, drafter

    def matrix(self, name: str, shape: tuple[int, ...], form: Form) -> Matrix:
        return self._of(name).matrix(name.removeprefix(_PREFIX), shape, form)

    def vector(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return self._of(name).vector(name.removeprefix(_PREFIX), shape)

    def cache_scale(self, name: str, heads: int) -> Tensor | None:
        return self._of(name).cache_scale(name.removeprefix(_PREFIX), heads)

    def check_all_used(self) -> None:
        self._target.check_all_used()
        self._drafter.check_all_used()

    def _of(self, name: str) -> Checkpoint:
        return self._drafter if name.startswith(_PREFIX) else self._target


def prepare_head(spec: ModelSpec, tensors: Tensors) -> ModelSpec:
    """Brings a draft head's tensors into the form that its spec names. Others need nothing."""
    if isinstance(spec, MtpSpec) and spec.names.mtp is not None:
        if not any(f"{spec.names.mtp.hidden_norm}." in name for name in tensors.by_name):
            raise ModelError(
                "speculative_config's method is 'mtp', and the checkpoint has no multi-token "
                "prediction layer: fine-tunes and conversions often leave it out"
            )
    elif isinstance(spec, Eagle3Spec):
        tensors.by_name = {
            name.removeprefix("model.").replace("midlayer.", "layers.0."): tensor
            for name, tensor in tensors.by_name.items()
            if name != "t2d"  # d2t says the same.
        }
        if spec.draft_vocab_size != spec.vocab_size:
            tensors.add(HEAD_ROWS, _head_rows(spec, tensors))
        tensors.by_name.pop("d2t", None)
        has_embedding = spec.has_embedding or "embed_tokens.weight" in tensors
        return dataclasses.replace(spec, has_embedding=has_embedding)
    return spec


def _head_rows(spec: Eagle3Spec, tensors: Tensors) -> Tensor:
    offsets = tensors.take("d2t", (spec.draft_vocab_size,), dtypes=["int64", "int32"])
    own = np.arange(spec.draft_vocab_size)
    if not np.isin(ids := own + offsets[()], range(spec.vocab_size)).all():
        raise ModelError("the drafter's d2t points outside the model's vocabulary")
    rows = np.full(spec.vocab_size, -1, np.float32)
    rows[ids] = own
    return Tensor(rows.shape, "float32", offsets.file, rows.__getitem__)
