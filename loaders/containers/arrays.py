"""Arrays that are alive in this process: JAX's, NumPy's and torch's."""

import functools
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx
from flax.core.meta import Partitioned
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from jax_engine.errors import ModelError
from jax_engine.loaders.containers.pytorch import as_array
from jax_engine.loaders.containers.tensors import Tensor

_ORIGIN = Path("the given weights")


def open_arrays(arrays: Mapping[Any, Any]) -> Iterator[tuple[str, Tensor]]:
    """Nothing is read or copied yet. The keys of nested mappings are joined with dots."""
    from_torch, seen = _TorchReader(), dict[int, tuple[Any, Tensor]]()
    for path, leaf in nnx.traversals.flatten_mapping(arrays).items():
        name = ".".join(map(str, path))
        array = leaf.get_value() if isinstance(leaf, nnx.Variable) else leaf
        array = array.unbox(apply_constraint=False) if isinstance(array, Partitioned) else array
        if id(array) not in seen:  # Tied names then share a Tensor, and need no comparing.
            seen[id(array)] = array, _tensor_of(name, array, from_torch)
        yield name, seen[id(array)][1]


def _tensor_of(name: str, array: Any, from_torch: "_TorchReader") -> Tensor:
    torch = sys.modules.get("torch")
    if isinstance(array, np.ndarray | np.generic):
        return Tensor(array.shape, array.dtype.name, _ORIGIN, np.asarray(array).__getitem__)
    if isinstance(array, jax.core.Tracer):
        raise ModelError(f"tensor {name} is a tracer: update the weights outside jax.jit")
    if isinstance(array, jax.Array):
        if array.is_deleted():
            raise ModelError(f"tensor {name} has been deleted, or donated to a computation")
        if not (array.is_fully_addressable or array.is_fully_replicated):
            raise ModelError(f"parts of tensor {name} are on other hosts: replicate it first")
        read = functools.partial(_slice_on_device, array)
        return Tensor(array.shape, array.dtype.name, _ORIGIN, read, is_on_device=True)
    if torch is not None and isinstance(array, torch.Tensor):
        if array.is_meta:
            raise ModelError(f"tensor {name} is on torch's meta device, so it has no values")
        dtype = str(array.dtype).removeprefix("torch.")
        return Tensor(tuple(array.shape), dtype, _ORIGIN, functools.partial(from_torch, array))
    raise ModelError(
        f"tensor {name} must be a JAX, NumPy or PyTorch array, not {type(array).__name__}"
    )


class _TorchReader:
    """Keeps the latest tensor on the host. torch-xla would compile a program for each slice."""

    def __init__(self) -> None:
        self._latest: tuple[Any, np.ndarray] | None = None
        self._lock = threading.Lock()

    def __call__(self, tensor: Any, index: tuple[slice, ...]) -> np.ndarray:
        with self._lock:
            if self._latest is None or self._latest[0] is not tensor:
                whole = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor  # FSDP
                self._latest = tensor, as_array(whole)
            return self._latest[1][index]


def _slice_on_device(array: jax.Array, index: tuple[slice, ...]) -> jax.Array:
    """The result is on one device, from which JAX can copy it straight to any other."""
    if array.is_fully_replicated:
        array = array.addressable_data(0)
    whole = array.sharding
    if isinstance(whole, NamedSharding):
        # On a mesh with explicit axes, JAX refuses to slice across shards.
        mesh = Mesh(whole.mesh.devices, whole.mesh.axis_names)
        array = jax.device_put(array, NamedSharding(mesh, whole.spec))
        whole = NamedSharding(mesh, PartitionSpec())
    elif whole.memory_kind != "device":
        whole = whole.with_memory_kind("device")
        array = jax.device_put(array, whole)
    starts = [np.int32(part.start) for part in index]
    sizes = tuple(part.stop - part.start for part in index)
    return _slicer(whole)(array, starts, sizes).addressable_data(0)


@functools.cache
def _slicer(result: Sharding) -> Callable[..., jax.Array]:
    return jax.jit(jax.lax.dynamic_slice, static_argnums=2, out_shardings=result)
