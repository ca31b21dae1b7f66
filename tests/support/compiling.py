"""Compiles the engine's programs from a config alone."""

from unittest import mock

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jax_engine import EngineOptions
from jax_engine.config.advice import require_fit
from jax_engine.config.engine_config import resolve_config
from jax_engine.loaders.description import ModelDescription
from jax_engine.pallas_kernels.settings import lowering_for
from jax_engine.platforms.hardware import Hardware
from jax_engine.runner.compiler import Compiler


def num_devices(options):
    return options.get("tensor_parallel_size", 1) * options.get("data_parallel_size", 1)


def lower_on(mesh, function, *arguments, platform=None):
    sharding = NamedSharding(mesh, PartitionSpec())
    placed = jax.tree.map(lambda each: each.update(sharding=sharding), arguments)
    with lowering_for(mesh):
        traced = jax.jit(function).trace(*placed)
        return traced.lower(lowering_platforms=platform and (platform,))


def resolve(model_config, hardware, **options):
    chosen = EngineOptions(**options)
    config = resolve_config(ModelDescription(model_config, chosen.quantization), chosen, hardware)
    require_fit(config, model_config, chosen)
    return config


def compiler_for(model_config, devices, **options):
    # Nothing is allocated, so the host may as well be large.
    with mock.patch("jax_engine.platforms.hardware.host_memory", return_value=2**40):
        hardware = Hardware.of(devices, num_devices(options))
    config = resolve(model_config, hardware, **options)
    return Compiler(config, config.topology.make_mesh(devices))


def lower_for_rows(compiler, name, rows):
    return compiler.lower(compiler.config.programs.by_name[name].key(rows))


def assert_nothing_big_is_copied(config, compiled, *, uses_kv_cache=True):
    """Temporaries take less than one layer's smallest matrix, and the cache is updated in place."""
    matrices = [each for each in jax.tree.leaves(config.model) if len(each.sources[0].axes) == 2]
    smallest = min(param.device_bytes // param.stack_size for param in matrices)
    memory = compiled.memory_analysis()
    assert memory.temp_size_in_bytes < smallest < config.memory.kv_pool_bytes
    assert (memory.alias_size_in_bytes >= config.memory.kv_pool_bytes) == uses_kv_cache
