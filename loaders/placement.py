"""Turns a model's recipes into arrays on a mesh. A process reads only its own devices' shares."""

import functools
import math
import operator
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jax_engine.loaders.blocks import fill_tasks
from jax_engine.loaders.checkpoint import Contents
from jax_engine.models_flax.recipes import Recipe
from jax_engine.pallas_kernels.cpu.library import usable_cores

# The host holds no more of an accelerator's array than this, or than one entry.
STAGED_BYTES = 256 * 2**20
_MOST_THREADS = 8


def reading_threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(usable_cores(), _MOST_THREADS), "jax-engine-load")


@dataclass(frozen=True)
class Placer:
    contents: Contents
    mesh: Mesh
    threads: Executor
    advance: Callable[[int], object]  # Hears of the bytes that have been read.

    def place(self, recipe: Recipe) -> jax.Array:
        local = set(self.mesh.local_devices)
        pieces = [
            self._place_share(recipe, number, device)
            for number, device in enumerate(self.mesh.devices.flat)
            if device in local
        ]
        return join(recipe, self.mesh, pieces)

    def _place_share(self, recipe: Recipe, number: int, device: jax.Device) -> jax.Array:
        step = max(1, STAGED_BYTES * recipe.entries // recipe.device_bytes)
        if recipe.on_host or step >= recipe.entries or adopts_host_arrays(device):
            return put(recipe, self._read(recipe, range(recipe.entries), number), device)

        array = zeros(recipe, device)
        for start in range(0, recipe.entries, step):
            entries = self._read(recipe, range(recipe.entries)[start : start + step], number)
            array = _write_in_place(array, entries, np.int32(start)).block_until_ready()
        return array

    def _read(self, recipe: Recipe, entries: range, number: int) -> np.ndarray:
        stack = aligned_empty((len(entries), *recipe.block.shape), recipe.block.dtype)
        tasks = [
            task
            for entry, block in zip(entries, stack, strict=True)
            for task in fill_tasks(recipe, self.contents, entry, number, block)
        ]
        for written in self.threads.map(operator.call, tasks):
            self.advance(written)
        return stack


def put(recipe: Recipe, stack: np.ndarray, device: jax.Device) -> jax.Array:
    kind = "pinned_host" if recipe.on_host else None
    target = NamedSharding(Mesh([device], "device"), PartitionSpec(), memory_kind=kind)
    # Waiting lets the host's copy go before the next one is made.
    return jax.device_put(stack, target, may_alias=True).block_until_ready()


def zeros(recipe: Recipe, device: jax.Device) -> jax.Array:
    # With only `device=`, JAX fills the array on the default device and then copies it.
    with jax.default_device(device):
        return jnp.zeros((recipe.entries, *recipe.block.shape), recipe.block.dtype, device=device)


def join(recipe: Recipe, mesh: Mesh, shares: list[Any]) -> jax.Array:
    whole = recipe.abstract(mesh)
    return jax.make_array_from_single_device_arrays(whole.shape, whole.sharding, shares)


def adopts_host_arrays(device: jax.Device) -> bool:
    return device.platform == "cpu"


@functools.partial(jax.jit, donate_argnums=0)
def _write_in_place(array: jax.Array, entries: jax.Array, start: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_slice_in_dim(array, entries, start, axis=0)


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """The CPU back end adopts a 64-byte aligned array with no copy, NumPy's huge pages and all."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + size].view(dtype).reshape(shape)
