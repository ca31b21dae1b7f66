"""Compiles an engine's programs, and keeps them in a table."""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec

from jax_engine.config.engine_config import EngineConfig
from jax_engine.console import notice, progress_bar
from jax_engine.errors import JaxEngineError, first_line
from jax_engine.models_flax.decoder import Decoder
from jax_engine.models_flax.own_layer import OwnLayerSpec
from jax_engine.models_flax.params.sharding import DATA_AXIS
from jax_engine.pallas_kernels.settings import lowering_for, own_settings
from jax_engine.programs.base import ProgramKey, State
from jax_engine.runner.program_cache import compile_or_load
from jax_engine.runner.state import abstract_state, for_each_replica, split_over


@dataclass(frozen=True)
class Compiler:
    """Works from shapes alone, so the mesh may be of devices that are only described."""

    config: EngineConfig
    mesh: Mesh
    _descriptions: dict[str, str] = field(default_factory=dict, init=False)

    def describe(self, key: ProgramKey) -> str | None:
        """All that a program is traced from. The parameter specs show the quantization."""
        config, program = self.config, self.config.programs.by_name[key.name]
        if any(isinstance(layer, OwnLayerSpec) for layer in config.spec.all_layers):
            return None  # A user's code may change, and may call anything.
        if key.name not in self._descriptions:
            weights = jax.tree.leaves(program.weights(config.model))
            model = program.settings(config.model, config.context), weights
            state = program.own_state(abstract_state(config, self.mesh))
            facts = repr((program, model, state, config.batch_format.shapes, self.mesh))
            self._descriptions[key.name] = re.sub(r"(<function \S+) at 0x\w+", r"\1", facts)
        return f"{key} of {self._descriptions[key.name]}"

    def fallbacks(self) -> Iterator[tuple[tuple[str, ...], "Compiler"]]:
        """The same programs, on the same arrays, with ever more of the kernels in plain XLA."""
        config = self.config
        kernels = {name: getattr(config.context, name) for name in config.optional_kernels}
        tuned = [name for name, kernel in kernels.items() if kernel.portable() != kernel]
        for count in range(len(tuned)):
            for names in itertools.combinations(tuned, count + 1):
                context = replace(
                    config.context, **{name: kernels[name].portable() for name in names}
                )
                portable = replace(config, context=context, model=Decoder(config.spec, context))
                yield names, replace(self, config=portable)

    def compile(self, key: ProgramKey) -> jax.stages.Compiled:
        with own_settings():
            return compile_or_load(
                functools.partial(self.lower, key),
                list(self.mesh.devices.flat),
                self.describe(key),
                self.config.platform.compiler_options,
            )

    def lower(self, key: ProgramKey, platform: str | None = None) -> jax.stages.Lowered:
        """It takes a flat list of weights, the state, the packed batch and its own inputs."""
        config, mesh, program = self.config, self.mesh, self.config.programs.by_name[key.name]
        params, structure = jax.tree.flatten(program.weights(config.model))
        words = jax.ShapeDtypeStruct((config.batch_format.num_words,), jnp.int32)
        arguments = (
            [param.abstract(mesh) for param in params],
            program.own_state(abstract_state(config, mesh)),
            for_each_replica(words, mesh),
            *split_over(program.input_axes, program.inputs(key.size), mesh),
        )

        def run(weights: list[jax.Array], state: State, words: jax.Array, *inputs: Any) -> Any:
            model, batch = jax.tree.unflatten(structure, weights), config.batch_format.unpack(words)
            changes, result = program(key.size, model, state, batch, *inputs)
            if config.topology.data > 1 and not program.result_axes:  # Rank 0 reads them all.
                result = jax.lax.all_gather(result, DATA_AXIS, tiled=True)
            return state | changes, (result, words) if program.returns_batch else result

        run.__name__ = f"{key.name}_{key.size}"
        specs = jax.tree.map(lambda array: array.sharding.spec, arguments)
        result = PartitionSpec(program.result_axes) if program.result_axes else PartitionSpec()
        outputs = specs[1], (result, specs[2]) if program.returns_batch else result
        sharded = jax.shard_map(run, mesh=mesh, in_specs=specs, out_specs=outputs, check_vma=False)
        options = config.platform.compiler_options
        jitted = jax.jit(sharded, donate_argnums=1, keep_unused=True, compiler_options=options)
        with own_settings(), lowering_for(mesh):
            traced = jitted.trace(*arguments)
            return traced.lower(lowering_platforms=(platform,) if platform else None)


class ProgramTable:
    """Compiles each planned program when it is first needed. Any other shape is an error."""

    def __init__(
        self,
        compiler: Compiler,
        guard: Callable[[ProgramKey], AbstractContextManager[None]],
        *,
        show_progress: bool,
    ) -> None:
        self._compiler, self._guard, self._show_progress = compiler, guard, show_progress
        self._planned = compiler.config.programs.keys
        self._compiled: dict[ProgramKey, jax.stages.Compiled] = {}

    def __getitem__(self, key: ProgramKey) -> jax.stages.Compiled:
        if key not in self._compiled:
            if key not in self._planned:
                sizes = [each.size for each in self._planned if each.name == key.name]
                raise JaxEngineError(f"{key} was not planned; the sizes are {sizes}")
            self._compile([key])
        return self._compiled[key]

    def compile_all(self) -> None:
        if missing := [key for key in self._planned if key not in self._compiled]:
            self._compile(missing)

    def _compile(self, keys: list[ProgramKey]) -> None:
        style = {"unit": "program", "leave": len(keys) > 1}
        with progress_bar("Compiling", len(keys), show=self._show_progress, **style) as bar:
            for key in keys:
                with self._guard(key):
                    self._compiled[key] = self._compile_or_fall_back(key)
                bar.update()

    def _compile_or_fall_back(self, key: ProgramKey) -> jax.stages.Compiled:
        """The check at start-up tries a kernel at one size, and a compiler may refuse another."""
        try:
            return self._compiler.compile(key)
        except Exception as error:  # A compiler can raise anything.
            for kernels, portable in self._compiler.fallbacks():
                with contextlib.suppress(Exception):
                    compiled = portable.compile(key)
                    notice(
                        f"{key} uses the slower XLA path for {' and '.join(kernels)}, because it "
                        f"did not compile with the tuned kernel: {first_line(error)}"
                    )
                    return compiled
            raise
