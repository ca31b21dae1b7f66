"""Turns parameter specs into arrays on a mesh. A process reads only its own devices' shards."""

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

from jax_engine.loaders.checkpoint import Contents
from jax_engine.loaders.placement.blocks import fill_tasks
from jax_engine.models_flax.params.specs import ParamSpec
from jax_engine.pallas_kernels.cpu.library import usable_cores

# The host holds no more of an accelerator's array than this, or than one layer or expert.
STAGED_BYTES = 256 * 2**20
_MOST_THREADS = 8


def reading_threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(usable_cores(), _MOST_THREADS), "jax-engine-load")


@dataclass(frozen=True)
class Placer:
    """Reads parameters from a checkpoint onto their devices."""

    contents: Contents
    mesh: Mesh
    threads: Executor
    advance: Callable[[int], object]  # Called with the number of bytes just read.

    def place(self, param: ParamSpec) -> jax.Array:
        """Each shard is read once, however many of this host's devices hold it."""
        local, shards = set(self.mesh.local_devices), param.num_shards(self.mesh)
        holders: dict[int, list[jax.Device]] = {}
        for number, device in enumerate(self.mesh.devices.flat):
            if device in local:
                holders.setdefault(number % shards, []).append(device)
        pieces: list[jax.Array] = []
        for number, devices in holders.items():
            shard = self._read_shard(param, number, devices[0])
            pieces += (put(param, shard, device) for device in devices)
            self.advance(param.device_bytes * (len(devices) - 1))
            del shard
        return join(param, self.mesh, pieces)

    def _read_shard(
        self, param: ParamSpec, number: int, device: jax.Device
    ) -> np.ndarray | jax.Array:
        step = max(1, STAGED_BYTES * param.stack_size // param.device_bytes)
        if param.on_host or step >= param.stack_size or adopts_host_arrays(device):
            return self._read(param, range(param.stack_size), number)

        array = zeros(param, device)
        for start in range(0, param.stack_size, step):
            part = self._read(param, range(param.stack_size)[start : start + step], number)
            array = _write_in_place(array, part, np.int32(start)).block_until_ready()
        return array

    def _read(self, param: ParamSpec, indices: range, number: int) -> np.ndarray:
        stack = aligned_empty((len(indices), *param.block.shape), param.block.dtype)
        tasks = [
            task
            for index, block in zip(indices, stack, strict=True)
            for task in fill_tasks(param, self.contents, index, number, block)
        ]
        for written in self.threads.map(operator.call, tasks):
            self.advance(written)
        return stack


def put(param: ParamSpec, stack: np.ndarray | jax.Array, device: jax.Device) -> jax.Array:
    kind = "pinned_host" if param.on_host else None
    target = NamedSharding(Mesh([device], "device"), PartitionSpec(), memory_kind=kind)
    # Waiting lets the host's copy go before the next one is made.
    return jax.device_put(stack, target, may_alias=True).block_until_ready()


def zeros(param: ParamSpec, device: jax.Device) -> jax.Array:
    # With only `device=`, JAX fills the array on the default device and then copies it.
    with jax.default_device(device):
        return jnp.zeros((param.stack_size, *param.block.shape), param.block.dtype, device=device)


def join(param: ParamSpec, mesh: Mesh, shards: list[Any]) -> jax.Array:
    whole = param.abstract(mesh)
    return jax.make_array_from_single_device_arrays(whole.shape, whole.sharding, shards)


def adopts_host_arrays(device: jax.Device) -> bool:
    return device.platform == "cpu"


@functools.partial(jax.jit, donate_argnums=0)
def _write_in_place(array: jax.Array, part: jax.Array, start: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_slice_in_dim(array, part, start, axis=0)


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """The CPU back end adopts a 64-byte aligned array with no copy, NumPy's huge pages and all."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + size].view(dtype).reshape(shape)
