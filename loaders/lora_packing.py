"""Lays an adapter out as the model's LoRA slots hold it (models_flax/layers/lora.py)."""

import hashlib
from pathlib import Path

import jax
import numpy as np

from jax_engine.errors import ModelError
from jax_engine.loaders import naming
from jax_engine.loaders.checkpoint import Contents
from jax_engine.loaders.containers.tensors import Tensor
from jax_engine.loaders.lora import AdapterConfig, checked_rank, split_factors
from jax_engine.loaders.matrices import DenseMatrix, Matrix
from jax_engine.loaders.placement.blocks import fill_tasks
from jax_engine.models_flax.context import BuildContext
from jax_engine.models_flax.decoder import Decoder
from jax_engine.models_flax.params.specs import ParamSpec
from jax_engine.pallas_kernels.numerics import pad_to
from jax_engine.scheduler.sequence import PackedAdapter

_MERGE = "is not supported for each request: the `lora` option merges such an adapter"


def pack_adapter(
    config: AdapterConfig, tensors: dict[str, Tensor], model: Decoder, context: BuildContext
) -> PackedAdapter:
    assert context.lora is not None
    (slots, most), digest = context.lora, hashlib.sha256()
    params = [param for param in jax.tree.leaves(model) if param.role == "adapter"]
    contents, parts = Contents(_matrices(config, tensors, model, params, most), {}), []
    for param in params:
        shape = context.tp_size if param.is_sharded else 1, param.stack_size // slots
        part = np.zeros((*shape, *param.block.shape), param.block.dtype)
        for shard, layer in np.ndindex(shape):
            for task in fill_tasks(param, contents, layer * slots, shard, part[shard, layer]):
                task()
        parts.append(part.reshape(*shape, -1).view(np.uint8))
        digest.update(parts[-1].data)
    return PackedAdapter(digest.hexdigest(), parts)


def _matrices(
    config: AdapterConfig,
    tensors: dict[str, Tensor],
    model: Decoder,
    params: list[ParamSpec],
    most: int,
) -> dict[str, Matrix]:
    """By the slots' names, and padded to their shapes."""
    factors, whole = split_factors(tensors)
    if whole:
        raise ModelError(f"a tensor that is no LoRA factor, as {min(whole)}, {_MERGE}")
    shapes, places = dict[str, tuple[int, ...]](), dict[str, int]()
    for param in params:
        fused = list(dict.fromkeys(source.names for source in param.sources))
        for source in param.sources:
            shapes |= dict.fromkeys(source.names, source.shape)
            places |= dict.fromkeys(source.names, fused.index(source.names))
    rename, matrices = naming.renamer(model.spec, tensors), dict[str, Matrix]()
    for module, parts in factors.items():
        name = rename(f"{module}.lora_")
        down, up = f"{name}A", f"{name}B"
        if down not in shapes:
            raise ModelError(
                f"{module} has no LoRA slot. Check that the adapter was trained on this model. An "
                f"adapter of experts, embeddings, the head or kv_b_proj {_MERGE}"
            )
        if others := parts.keys() - {"A", "B"}:
            raise ModelError(f"lora_{min(others)}, which {module} has, {_MERGE}")
        if (rank := checked_rank(module, parts, (shapes[up][0], shapes[down][1]))) > most:
            raise ModelError(f"{module} has rank {rank}, and max_lora_rank is {most}")
        first, second = (parts[each][()].astype(np.float32) for each in "AB")
        if not (np.isfinite(first).all() and np.isfinite(second).all()):
            raise ModelError(f"{module} has NaN or infinity in it")
        second = np.pad(second * config.scale(module, rank), [(0, 0), (places[up] * most, 0)])
        matrices |= {down: _matrix(first, shapes[down]), up: _matrix(second, shapes[up])}
    return matrices


def _matrix(values: np.ndarray, shape: tuple[int, ...]) -> Matrix:
    return DenseMatrix(Tensor(shape, "float32", Path(), pad_to(values, *shape).__getitem__))
