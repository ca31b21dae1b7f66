"""The table of compiled programs. A shape that is not planned here fails, and never compiles."""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jax_engine.console import notice, progress_bar
from jax_engine.device.program_cache import compile_or_load
from jax_engine.device.slot_tables import SlotEntries
from jax_engine.device.state import DeviceState
from jax_engine.device.step import StepFunctions
from jax_engine.errors import JaxEngineError, first_line
from jax_engine.models_flax.decoder import Decoder
from jax_engine.models_flax.heads import Head
from jax_engine.models_flax.parts import Parts
from jax_engine.pallas_kernels.numerics import ceil_div
from jax_engine.pallas_kernels.settings import lowering_for, own_settings

Kind = Literal["trunk", "sample", "score", "load_slot", "pool", "project"]
SCORE_ROWS = 128
SLOT_ENTRIES = 1024


class Program(NamedTuple):
    kind: Kind  # A method of StepFunctions.
    size: int


def weights_for(kind: Kind, model: Decoder) -> Decoder | Head | None:
    return model if kind == "trunk" else None if kind == "load_slot" else model.output_head


@dataclass(frozen=True, kw_only=True)
class Programs:
    """Describes every program by shapes alone, so it can be compiled for absent devices too."""

    functions: StepFunctions
    mesh: Mesh
    parts: Parts
    model: Decoder  # Of recipes, built from `parts`.
    state: DeviceState  # Abstract.
    token_buckets: list[int]
    row_buckets: list[int]
    compiler_options: dict[str, Any]
    optional_kernels: tuple[str, ...]  # Of "attention" and "matmul": those not asked for by name.

    @functools.cached_property
    def sizes(self) -> dict[Kind, list[int]]:
        scored = [min(SCORE_ROWS, self.token_buckets[-1])]
        if self.model.spec.pooler is not None:
            return {"trunk": self.token_buckets, "pool": self.row_buckets[-1:], "project": scored}
        return {
            "trunk": self.token_buckets,
            "sample": self.row_buckets,
            "score": scored,
            "load_slot": [SLOT_ENTRIES],
        }

    @functools.cached_property
    def replicated(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec())

    @functools.cached_property
    def description(self) -> str:
        """All that the programs are traced from. The recipes show the weights' layouts."""
        facts = repr(
            (self.functions, self.mesh, self.parts, jax.tree.leaves(self.model), self.state)
        )
        return re.sub(r"(<function \S+) at 0x\w+", r"\1", facts)

    def __iter__(self) -> Iterator[Program]:
        return (Program(kind, size) for kind, sizes in self.sizes.items() for size in sizes)

    def fitting(self, kind: Kind, count: int) -> Program:
        return Program(kind, min(size for size in self.sizes[kind] if size >= count))

    def mask_shape(self, rows: int) -> tuple[int, int, int]:
        return 2, rows, ceil_div(self.model.spec.vocab_size, 32)

    def fallbacks(self) -> Iterator[tuple[tuple[str, ...], "Programs"]]:
        """The same programs, on the same arrays, with ever more of the kernels in plain XLA."""
        kernels = {name: getattr(self.parts, name) for name in self.optional_kernels}
        tuned = [name for name, kernel in kernels.items() if kernel.portable() != kernel]
        for count in range(len(tuned)):
            for names in itertools.combinations(tuned, count + 1):
                parts = replace(self.parts, **{name: kernels[name].portable() for name in names})
                yield names, replace(self, parts=parts, model=Decoder(parts))

    def compile(self, program: Program) -> jax.stages.Compiled:
        with own_settings():
            return compile_or_load(
                functools.partial(self.lower, program),
                list(self.mesh.devices.flat),
                f"{program} of {self.description}",
                self.compiler_options,
            )

    def lower(self, program: Program, platform: str | None = None) -> jax.stages.Lowered:
        """The program takes its weights as a flat list, the state, and its own inputs."""
        recipes, structure = jax.tree.flatten(weights_for(program.kind, self.model))
        arguments = (
            [each.abstract(self.mesh) for each in recipes],
            self.state,
            *self._inputs(program),
        )
        partitions = jax.tree.map(lambda array: array.sharding.spec, arguments)

        def run(weights: list[jax.Array], *rest: Any) -> Any:
            model = jax.tree.unflatten(structure, weights)
            return getattr(self.functions, program.kind)(program.size, model, *rest)

        run.__name__ = f"{program.kind}_{program.size}"
        sharded = jax.shard_map(
            run,
            mesh=self.mesh,
            in_specs=partitions,
            out_specs=(partitions[1], PartitionSpec()),
            check_vma=False,
        )
        jitted = jax.jit(
            sharded, donate_argnums=1, keep_unused=True, compiler_options=self.compiler_options
        )
        with own_settings(), lowering_for(self.mesh):
            traced = jitted.trace(*arguments)
            return traced.lower(lowering_platforms=(platform,) if platform else None)

    def _inputs(self, program: Program) -> tuple[Any, ...]:
        def array(dtype: Any, *shape: int) -> Any:
            return jax.ShapeDtypeStruct(shape, dtype, sharding=self.replicated)

        words = array(jnp.int32, self.functions.format.num_words)
        match program.kind:
            case "trunk" | "pool":
                return (words,)
            case "sample":
                return words, array(jnp.uint32, *self.mask_shape(program.size))
            case "score" | "project":
                return words, array(jnp.int32)
            case "load_slot":
                scalars = map(array, (jnp.int32, jnp.bool, jnp.int32, jnp.float32))
                lists = (array(dtype, program.size) for dtype in (*[jnp.int32] * 3, jnp.float32))
                return (SlotEntries(*scalars, *lists),)


class ProgramTable:
    """Compiles each planned program when it is first needed."""

    def __init__(
        self,
        programs: Programs,
        guard: Callable[[str], AbstractContextManager[None]],  # Takes a program's name.
        *,
        show_progress: bool,
    ) -> None:
        self._guard = guard
        self._programs = programs
        self._show_progress = show_progress
        self._compiled: dict[Program, jax.stages.Compiled] = {}

    def __getitem__(self, program: Program) -> jax.stages.Compiled:
        if program not in self._compiled:
            if program not in self._programs:
                raise JaxEngineError(
                    f"the {program.kind} program of size {program.size} was not planned; "
                    f"the sizes are {self._programs.sizes.get(program.kind, [])}"
                )
            self._compile([program])
        return self._compiled[program]

    def compile_all(self) -> None:
        if missing := [program for program in self._programs if program not in self._compiled]:
            self._compile(missing)

    def _compile(self, programs: list[Program]) -> None:
        style = {"unit": "program", "leave": len(programs) > 1}
        with progress_bar("Compiling", len(programs), show=self._show_progress, **style) as bar:
            for program in programs:
                name = f"the {program.kind} program of size {program.size}"
                with self._guard(name):
                    self._compiled[program] = self._compile_or_fall_back(program, name)
                bar.update()

    def _compile_or_fall_back(self, program: Program, name: str) -> jax.stages.Compiled:
        """The check at start-up tries a kernel at one size, and a compiler may refuse another."""
        try:
            return self._programs.compile(program)
        except Exception as error:  # A compiler can raise anything.
            for kernels, portable in self._programs.fallbacks():
                with contextlib.suppress(Exception):
                    compiled = portable.compile(program)
                    notice(
                        f"{name} uses the slower XLA path for {' and '.join(kernels)}, because it "
                        f"did not compile with the tuned kernel: {first_line(error)}"
                    )
                    return compiled
            raise
