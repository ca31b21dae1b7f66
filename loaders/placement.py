"""Turns a model's recipes into arrays on a mesh."""

import math
from collections.abc import Callable

import jax
import numpy as np
from jax.sharding import Mesh

from jax_engine.console import progress_bar
from jax_engine.errors import ModelError
from jax_engine.loaders.checkpoint import Checkpoint
from jax_engine.models_flax.decoder import Decoder
from jax_engine.models_flax.weights import Recipe, Source


def expected_shapes(model: Decoder) -> dict[str, tuple[int, ...]]:
    return {
        source.name.format(layer=layer): source.shape
        for recipe in jax.tree.leaves(model)
        for source in recipe.sources
        for layer in range(recipe.layers)
    }


def load_weights(
    model: Decoder, checkpoint: Checkpoint, mesh: Mesh, *, show_progress: bool
) -> Decoder:
    """Returns `model` with an array in place of each recipe."""
    _check_tensors(expected_shapes(model), checkpoint)
    total = sum(recipe.device_bytes for recipe in jax.tree.leaves(model)) * len(mesh.local_devices)
    with progress_bar("Loading", total, show=show_progress, unit="B", unit_scale=True) as bar:
        return jax.tree.map(lambda recipe: _place(recipe, checkpoint, mesh, bar.update), model)


def _check_tensors(expected: dict[str, tuple[int, ...]], checkpoint: Checkpoint) -> None:
    for name, shape in expected.items():
        if name not in checkpoint.shapes:
            raise ModelError(f"the checkpoint lacks tensor {name}, which config.json calls for")
        if checkpoint.shapes[name] != shape:
            raise ModelError(
                f"tensor {name} has shape {list(checkpoint.shapes[name])}, "
                f"but config.json calls for {list(shape)}"
            )
    for name in checkpoint.shapes:
        # Many checkpoints also store their tied head and their RoPE frequencies.
        if name not in expected and name != "lm_head.weight" and not name.endswith(".inv_freq"):
            raise ModelError(
                f"the checkpoint has tensor {name}, which config.json does not explain"
            )


def _place(
    recipe: Recipe, checkpoint: Checkpoint, mesh: Mesh, advance: Callable[[int], object]
) -> jax.Array:
    pieces = []
    for number, device in enumerate(mesh.devices.flat):
        if device not in mesh.local_devices:
            continue
        stack = _aligned_empty((recipe.layers, *recipe.block.shape), recipe.block.dtype)
        for layer in range(recipe.layers):
            shares = [_read_share(checkpoint, source, layer, number) for source in recipe.sources]
            stack[layer] = recipe.pack(np.concatenate(shares) if len(shares) > 1 else shares[0])
            advance(stack[layer].nbytes)
        # Waiting lets the host's copy go before the next one is made.
        pieces.append(jax.device_put(stack, device, may_alias=True).block_until_ready())
    whole = recipe.abstract(mesh)
    return jax.make_array_from_single_device_arrays(whole.shape, whole.sharding, pieces)


def _read_share(checkpoint: Checkpoint, source: Source, layer: int, device: int) -> np.ndarray:
    index = tuple(axis.share(device) for axis in source.axes)
    shape = tuple(axis.local_size for axis in source.axes)
    if any(part.start == part.stop for part in index):
        return np.zeros(shape, np.float32)
    share = checkpoint.read(source.name.format(layer=layer), index)
    if share.shape == shape:
        return share
    return np.pad(share, [(0, want - have) for want, have in zip(shape, share.shape, strict=True)])


def _aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """The CPU back end adopts a 64-byte aligned array with no copy, NumPy's huge pages and all."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + size].view(dtype).reshape(shape)
