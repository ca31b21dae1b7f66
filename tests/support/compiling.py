"""Compiles the engine's programs from a config alone."""

from unittest import mock

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jax_engine import EngineOptions
from jax_engine.loaders.description import ModelDescription
from jax_engine.pallas_kernels.settings import lowering_for
from jax_engine.runner.blueprint import draw_up


def lower_on(mesh, function, *arguments, platform=None):
    sharding = NamedSharding(mesh, PartitionSpec())
    placed = jax.tree.map(lambda each: each.update(sharding=sharding), arguments)
    with lowering_for(mesh):
        traced = jax.jit(function).trace(*placed)
        return traced.lower(lowering_platforms=platform and (platform,))


def blueprint_for(config, devices, hardware=None, **options):
    chosen = EngineOptions(**options)
    description = ModelDescription(config, chosen.quantization)
    with mock.patch(
        "jax_engine.platforms.hardware.host_memory", return_value=2**40
    ):  # None is used.
        return draw_up(description, chosen, devices, hardware=hardware)


def assert_nothing_big_is_copied(blueprint, compiled):
    """Temporaries take less than one layer's smallest matrix, and the pool is updated in place."""
    params = jax.tree.leaves(blueprint.programs.model)
    matrices = [param for param in params if len(param.sources[0].axes) == 2]
    smallest = min(param.device_bytes // param.entries for param in matrices)
    memory = compiled.memory_analysis()
    assert memory.temp_size_in_bytes < smallest < blueprint.memory.kv_pool_bytes
    assert memory.alias_size_in_bytes >= blueprint.memory.kv_pool_bytes
