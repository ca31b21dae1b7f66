"""A model's arrays, which can be changed in place, moved to the host, or dropped."""

import ctypes
import functools
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jax_engine.loaders import placement
from jax_engine.loaders.checkpoint import Contents
from jax_engine.loaders.patches import Patch, find_patches
from jax_engine.models_flax.decoder import Decoder
from jax_engine.models_flax.recipes import Recipe, VectorRecipe

# One device's stack: where it is used, or waiting on the host, or dropped.
Share = jax.Array | np.ndarray | None
Guard = Callable[[Recipe, int], AbstractContextManager[None]]  # Takes the bytes placed before it.


class WeightStore:
    """No step may run between a change and the next call of `model`."""

    def __init__(self, model: Decoder, arrays: list[jax.Array], mesh: Mesh, guard: Guard) -> None:
        self._recipes, self._structure = jax.tree.flatten(model)
        self._stacks: list[jax.Array | list[Share]] = list(arrays)
        self._mesh, self._guard = mesh, guard

    def model(self) -> Decoder:
        """Puts whatever waits on the host in its place."""
        for index, recipe in enumerate(self._recipes):
            if isinstance(shares := self._stacks[index], list):
                with self._guarded(index):
                    for number, device in enumerate(self._mesh.devices.flat):
                        if isinstance(share := shares[number], np.ndarray):
                            shares[number] = placement.put(recipe, share, device)
                self._stacks[index] = placement.join(recipe, self._mesh, shares)
        return jax.tree.unflatten(self._structure, self._stacks)

    def write(self, contents: Contents) -> None:
        with placement.reading_threads() as threads:
            for index, recipe in enumerate(self._recipes):
                if contents.names.isdisjoint(recipe.names):
                    continue
                shares = self._shares(index)
                with self._guarded(index):
                    for number, device in enumerate(self._mesh.devices.flat):
                        patches = find_patches(recipe, contents, number, device, threads)
                        _apply(patches, recipe, shares, number, device)

    def lost_names(self) -> set[str]:
        """Those of which a share has been dropped, or was donated to a write that failed."""
        return {
            name
            for recipe, shares in zip(self._recipes, self._stacks, strict=True)
            if isinstance(shares, list) and any(map(_is_lost, shares))
            for name in recipe.names
        }

    def leave_devices(self, *, keep: bool) -> None:
        for index, recipe in enumerate(self._recipes):
            # A trainer does not have the scales of an FP8 pool, so it could not replace them.
            is_kept = keep or (isinstance(recipe, VectorRecipe) and recipe.is_optional)
            if is_kept and recipe.on_host:
                continue
            shares = self._shares(index)
            for number, share in enumerate(shares):
                if not is_kept or _is_lost(share):
                    shares[number] = None
                elif isinstance(share, jax.Array):
                    shares[number] = _copy_on_host(share)
                _delete(share)

    def free(self) -> None:
        for array in jax.tree.leaves(self._stacks):
            _delete(array)
        self._stacks = []

    def _shares(self, index: int) -> list[Share]:
        if isinstance(stack := self._stacks[index], list):
            return stack
        by_device = {shard.device: shard.data for shard in stack.addressable_shards}
        shares: list[Share] = [by_device[device] for device in self._mesh.devices.flat]
        self._stacks[index] = shares
        return shares

    def _guarded(self, index: int) -> AbstractContextManager[None]:
        placed = sum(each.device_bytes for each in self._recipes[:index] if not each.on_host)
        return self._guard(self._recipes[index], placed)


def _apply(
    patches: Iterable[Patch], recipe: Recipe, shares: list[Share], number: int, device: jax.Device
) -> None:
    is_cpu, share = placement.adopts_host_arrays(device), shares[number]
    if _is_lost(share):
        if is_cpu or recipe.on_host:
            shape = recipe.entries, *recipe.block.shape
            share = shares[number] = placement.aligned_empty(shape, recipe.block.dtype)
            share.fill(0)
        else:
            shares[number] = placement.zeros(recipe, device)
    elif isinstance(share, jax.Array) and recipe.on_host and not is_cpu:
        shares[number] = _copy_on_host(share)
        share.delete()

    for entry, start, part, mask in patches:
        share = shares[number]
        if isinstance(share, jax.Array) and not is_cpu:
            # Waiting bounds the memory in flight, and lets the caller delete its own arrays.
            written = _write(share, part, mask, np.int32(entry), np.int32(start))
            shares[number] = written.block_until_ready()
        else:
            stack = share if isinstance(share, np.ndarray) else _memory_of(share)
            np.copyto(stack[entry, start : start + len(part)], part, where=bool(mask.all()) or mask)


@functools.partial(jax.jit, donate_argnums=0)
def _write(
    stack: jax.Array, part: jax.Array, mask: jax.Array, entry: jax.Array, start: jax.Array
) -> jax.Array:
    corner = [entry, start, *[jnp.int32(0)] * (part.ndim - 1)]
    old = jax.lax.dynamic_slice(stack, corner, (1, *part.shape))
    return jax.lax.dynamic_update_slice(stack, jnp.where(mask, part, old), corner)


def _memory_of(share: jax.Array | None) -> np.ndarray:
    """A CPU's array, writable. XLA would copy all of a stack that it has adopted to change it."""
    assert share is not None
    memory = (ctypes.c_uint8 * share.nbytes).from_address(share.unsafe_buffer_pointer())
    return np.frombuffer(memoryview(memory), share.dtype).reshape(share.shape)


def _copy_on_host(share: jax.Array) -> np.ndarray:
    copy = placement.aligned_empty(share.shape, share.dtype)
    copy[...] = share
    return copy


def _is_lost(share: Share) -> bool:
    return share is None or (isinstance(share, jax.Array) and share.is_deleted())


def _delete(share: Share) -> None:
    if isinstance(share, jax.Array):
        share.delete()
