"""Checks new tensors against the model that is loaded."""

import difflib
from collections.abc import Iterable

import jax

from jax_engine.console import notice
from jax_engine.errors import ModelError
from jax_engine.loaders import naming
from jax_engine.loaders.checkpoint import (
    Contents,
    StoredCheckpoint,
    UnknownTensorError,
    find_contents,
)
from jax_engine.loaders.containers.tensors import Tensor, Tensors
from jax_engine.loaders.experts import split_experts
from jax_engine.loaders.joint import JointCheckpoint
from jax_engine.loaders.latent import split_heads
from jax_engine.loaders.mapping import expected_tensors
from jax_engine.loaders.quantization.scheme import Scheme
from jax_engine.loaders.vision import tower_tensors
from jax_engine.models_flax.decoder import Decoder
from jax_engine.models_flax.params.specs import MatrixSpec
from jax_engine.models_flax.spec import ModelSpec
from jax_engine.weight_rule import KNOWN_MAPPINGS


def as_loaded(spec: ModelSpec, named: Iterable[tuple[str, Tensor]]) -> Tensors:
    """Some of a model's tensors, under the names that `spec` has from its own checkpoint."""
    given, tensors = Tensors(dict(named)), Tensors()
    if adapted := next((name for name in given.by_name if ".lora_" in name), None):
        raise ModelError(
            f"tensor {adapted} is an adapter's: give the model from PEFT's merge_and_unload()"
        )
    for name in [name for name in given.by_name if naming.unwrapped(name).startswith("v_head.")]:
        notice("the new weights' v_head is left out: a value head is no part of the model")
        del given.by_name[name]
    naming.tidy(spec, given)
    rename = naming.renamer(spec, given.by_name)
    for name, tensor in given.by_name.items():
        tensors.add(rename(name), tensor)
    split_experts(spec, tensors)
    if spec.tied_head and not naming.tie(spec, tensors) and spec.pooler is None:
        raise ModelError(
            f"{spec.names.head} differs from the embedding, and this engine has one table for both"
        )
    return tensors


def find_changes(
    model: Decoder, tensors: Tensors, scheme: Scheme | None, *, whole: bool
) -> Contents:
    split_heads(model.spec, tensors, scheme, whole=whole)
    checkpoint = StoredCheckpoint(model.spec, tensors, scheme)
    modules = {name.rpartition(".")[0] for name in tensors.by_name if not name.endswith(".bias")}
    names = model.spec.names
    if model.spec.tied_head and names.body + names.embedding in modules:
        modules.add(names.head)  # It may be a quantized copy.
    given = None if whole else modules | tensors.by_name.keys()
    params = [param for param in jax.tree.leaves(model) if param.role == "model"]
    for param in (each for each in params if isinstance(each, MatrixSpec)):
        for name in param.names if given is None else given.intersection(param.names):
            layouts = checkpoint.layout(name), param.kernel.quantization
            if layouts[0] != layouts[1]:
                new, loaded = (each or "dense" for each in layouts)
                raise ModelError(
                    f"{name} is {new} in the new weights, and {loaded} in this engine, which "
                    "cannot change that"
                )
    try:
        return find_contents(params, checkpoint, given)
    except UnknownTensorError as error:
        raise ModelError(_nearest(model.spec, error.name, tensors.find(error.name))) from None


def find_tower_changes(
    model: Decoder, named: Iterable[tuple[str, Tensor]], scheme: Scheme | None
) -> Contents:
    assert model.spec.vision is not None
    tensors = tower_tensors(model.spec.vision, named)
    own = StoredCheckpoint(model.spec.vision, tensors, scheme)
    given = {
        f"vision:{x}" for name in tensors.by_name for x in (name, name.removesuffix(".weight"))
    }
    empty = StoredCheckpoint(model.spec, Tensors(), None)
    return find_contents(model.tower, JointCheckpoint(empty, vision=own), given)


def _nearest(spec: ModelSpec, name: str, tensor: Tensor) -> str:
    expected = expected_tensors(spec)
    nearest = difflib.get_close_matches(name, expected, n=3, cutoff=0)
    return (
        f"the model has no tensor {name} {list(tensor.shape)}; the nearest are "
        f"{', '.join(f'{each} {list(expected[each].shape)}' for each in nearest)}. For other names "
        f"and layouts, give `mapping`: {', '.join(map(repr, KNOWN_MAPPINGS))} or WeightRules"
    )
