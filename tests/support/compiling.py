"""Compiles the engine's programs from a config alone."""

from unittest import mock

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jax_engine import EngineOptions
from jax_engine.device.blueprint import draw_up
from jax_engine.loaders.model import Description
from jax_engine.pallas_kernels.settings import lowering_for


def lower_on(mesh, function, *arguments, platform=None):
    sharding = NamedSharding(mesh, PartitionSpec())
    placed = jax.tree.map(lambda each: each.update(sharding=sharding), arguments)
    with lowering_for(mesh):
        traced = jax.jit(function).trace(*placed)
        return traced.lower(lowering_platforms=platform and (platform,))


def blueprint_for(config, devices, hardware=None, **options):
    chosen = EngineOptions(**options)
    description = Description(config, chosen.quantization)
    with mock.patch("jax_engine.device.hardware.host_memory", return_value=2**40):  # None is used.
        return draw_up(description, chosen, devices, hardware=hardware)


def assert_nothing_big_is_copied(blueprint, compiled):
    """Temporaries take less than one layer's smallest matrix, and the pool is updated in place."""
    recipes = jax.tree.leaves(blueprint.programs.model)
    matrices = [recipe for recipe in recipes if len(recipe.sources[0].axes) == 2]
    smallest = min(recipe.device_bytes // recipe.entries for recipe in matrices)
    memory = compiled.memory_analysis()
    assert memory.temp_size_in_bytes < smallest < blueprint.memory.kv_pool_bytes
    assert memory.alias_size_in_bytes >= blueprint.memory.kv_pool_bytes
