"""Makes the device's state: the KV cache, and the arrays that the programs declare."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jax_engine.config.engine_config import EngineConfig
from jax_engine.kv_cache.layout import CacheArray
from jax_engine.models_flax.params.sharding import DATA_AXIS, MODEL_AXIS
from jax_engine.pallas_kernels.settings import own_settings
from jax_engine.programs.base import State
from jax_engine.runner.program_cache import compile_or_load


def split_over(axes: tuple[str, ...], shapes: Any, mesh: Mesh) -> Any:
    """From the shapes on one device. Those along `axes` lie one after another, on axis 0."""
    sharding = NamedSharding(mesh, PartitionSpec(axes) if axes else PartitionSpec())
    count = math.prod(mesh.shape[axis] for axis in axes)

    def whole(own: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        shape = (count * own.shape[0], *own.shape[1:]) if axes else own.shape
        return own.update(shape=shape, sharding=sharding)

    return jax.tree.map(whole, shapes)


def for_each_replica(shapes: Any, mesh: Mesh) -> Any:
    return split_over((DATA_AXIS,), shapes, mesh)


def abstract_state(config: EngineConfig, mesh: Mesh) -> State:
    by_head = NamedSharding(mesh, PartitionSpec(None, DATA_AXIS, MODEL_AXIS))

    def kv_cache(array: CacheArray) -> tuple[jax.ShapeDtypeStruct, ...]:
        heads = array.format.kv_heads * config.topology.model
        shape = array.layers, config.topology.data * config.cache.num_pages[array.pool], heads
        return tuple(
            page.update(shape=(*shape, *page.shape), sharding=by_head)
            for page in array.format.arrays
        )

    kv_caches = tuple(map(kv_cache, config.model.cache_layout.arrays))
    return {**for_each_replica(config.programs.state(), mesh), "kv_caches": kv_caches}


def compile_new_state(config: EngineConfig, mesh: Mesh) -> Callable[[], State]:
    abstract, attention = abstract_state(config, mesh), config.context.attention

    def empty_shard(array: Any) -> jax.Array:
        shape = array.sharding.shard_shape(array.shape)
        return attention.empty_pages(jax.ShapeDtypeStruct(shape, array.dtype))

    def make() -> State:
        tables = {name: jnp.zeros(a.shape, a.dtype) for name, a in config.programs.state().items()}
        return {**tables, "kv_caches": jax.tree.map(empty_shard, abstract["kv_caches"])}

    shardings = jax.tree.map(lambda array: array.sharding, abstract)
    specs = jax.tree.map(lambda sharding: sharding.spec, shardings)
    sharded = jax.shard_map(make, mesh=mesh, in_specs=(), out_specs=specs, check_vma=False)
    with own_settings():
        lower = jax.jit(sharded, out_shardings=shardings).lower
        return compile_or_load(lower, list(mesh.devices.flat), repr((abstract, attention)))
