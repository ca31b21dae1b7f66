"""Finds or makes the tensors of a pooling model's head, and drops those of heads it lacks."""

import dataclasses
from collections.abc import Callable

import numpy as np

from jax_engine.errors import ModelError
from jax_engine.loaders.containers.pytorch import MapLocation, open_pytorch
from jax_engine.loaders.containers.safetensors import open_safetensors
from jax_engine.loaders.containers.tensors import Tensor, Tensors
from jax_engine.loaders.hub.model_files import ModelFiles
from jax_engine.loaders.naming import prefix_of
from jax_engine.models_flax.layers.heads import PoolerSpec
from jax_engine.models_flax.spec import ModelSpec


def add_dense_modules(
    pooler: PoolerSpec, tensors: Tensors, files: ModelFiles, location: MapLocation
) -> None:
    """sentence-transformers keeps each one's weights in a folder of its own."""
    for name in (each.name for each in pooler.projections if pooler.task == "embed"):
        folder = name.removesuffix(".linear")
        if f"{name}.weight" in tensors:  # A converted checkpoint has them with the rest.
            continue
        safe, pickled = f"{folder}/model.safetensors", f"{folder}/pytorch_model.bin"
        if safe in files.names_here() or safe in (names := files.names()) or pickled not in names:
            named = open_safetensors(*files.fetch([safe]))
        else:
            named = open_pytorch(files.fetch([pickled]), location)
        for own, tensor in named:
            tensors.add(f"{folder}.{own}", tensor)


def locate_pooler(spec: ModelSpec, tensors: Tensors, token_id: Callable[[str], int]) -> ModelSpec:
    assert spec.pooler is not None
    pooler, names = spec.pooler, spec.names
    projections = tuple(
        each._replace(name=prefix_of(tensors, each.name, "") + each.name)
        for each in pooler.projections
    )
    table = (names.body + names.embedding if spec.tied_head else names.head) + ".weight"
    if pooler.label_tokens and table in tensors and f"{projections[0].name}.weight" not in tensors:
        rows = [token_id(token) for token in pooler.label_tokens]
        score = _label_rows(tensors, table, rows, projections[0].outputs)
        tensors.add(f"{projections[0].name}.weight", score)
    spare = {f"{names.head}.", f"{names.body}pooler.dense."} - {f"{p.name}." for p in projections}
    tensors.used.update(name for name in tensors.by_name if name.startswith(tuple(spare)))
    return dataclasses.replace(spec, pooler=dataclasses.replace(pooler, projections=projections))


def _label_rows(tensors: Tensors, name: str, rows: list[int], labels: int) -> Tensor:
    table = tensors.take(name)
    if len(table.shape) != 2 or max(rows) >= table.shape[0]:
        raise ModelError(f"tensor {name} has no row for the tokens of 'classifier_from_token'")
    values = np.concatenate([table[row : row + 1] for row in rows]).astype(np.float32)
    if labels < len(rows):  # The sigmoid of this difference is the softmax over the two.
        values = values[1:] - values[:1]
    return Tensor(values.shape, "float32", table.file, values.__getitem__)
