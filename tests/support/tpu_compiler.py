"""Builds programs for absent TPUs. Lowering needs nothing, and compiling needs libtpu."""

import dataclasses
import math
from typing import Any, NamedTuple
from unittest import mock

from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from jax_engine.models_flax.params.sharding import MODEL_AXIS
from jax_engine.pallas_kernels.tpu_generations import GENERATIONS
from jax_engine.platforms import kernels
from jax_engine.platforms.chips import GIB, TPUS
from jax_engine.platforms.hardware import Hardware
from jax_engine.programs.state import abstract_state
from jax_engine.runner.compiler import Program
from jax_engine.tools.plan import compile
from jax_engine.tools.plan.topologies import described_devices
from tests.support import tpu_digests
from tests.support.compiling import blueprint_for, lower_on


class Built(NamedTuple):
    lowered_text: str
    compiled: Any  # None if it was only lowered.


@dataclasses.dataclass
class Slice:
    topology: str  # As libtpu names it, such as v6e:2x2.
    compiles: bool
    record_property: Any  # pytest's.

    def __post_init__(self):
        name, _, shape = self.topology.partition(":")
        self.chip = TPUS[name.replace("tpu7x", "v7x")]
        self.generation = GENERATIONS[self.chip.generation]
        self.size = math.prod(map(int, shape.split("x")))

    def blueprint(self, config, **options):
        hardware = Hardware(
            platform="tpu",
            name=self.chip.kinds[0],
            devices=self.size,
            memory_bytes=int(self.chip.memory_gib * GIB),
            generation=self.chip.generation,
        )
        with mock.patch.object(kernels, "make_mesh", lambda _, size: self._abstract_mesh(size)):
            return blueprint_for(config, [], hardware, **options)

    def build(self, blueprint, kind, size):
        program = Program(kind, size)
        return self._build(
            blueprint.programs.lower(program, "tpu"),
            lambda: self._on_devices(blueprint).programs.lower(program),
        )

    def build_function(self, function, *arguments):
        return self._build(
            lower_on(self._abstract_mesh(1), function, *arguments, platform="tpu"),
            lambda: lower_on(self._mesh(1), function, *arguments),
        )

    def analyze(self, blueprint):
        """Builds the largest program of each kind, and returns the compiler's account, if any."""
        account = compile.analyze(self._on_devices(blueprint)) if self.compiles else None
        for kind, sizes in blueprint.programs.sizes.items():
            self._note(blueprint.programs.lower(Program(kind, sizes[-1]), "tpu").as_text())
        return account

    def _build(self, lowered, lower_on_devices):
        built = Built(lowered.as_text(), lower_on_devices().compile() if self.compiles else None)
        self._note(built.lowered_text)
        return built

    def _note(self, lowered_text):
        for kernel, digest in tpu_digests.find(lowered_text):
            self.record_property(tpu_digests.PROPERTY, [kernel, digest, self.compiles])
            if not self.compiles:
                tpu_digests.assert_the_manual_is_true(kernel, digest)

    def _abstract_mesh(self, size):
        device = AbstractDevice(self.chip.kinds[0], self.generation.cores, "tpu")
        return AbstractMesh((size,), (MODEL_AXIS,), (AxisType.Auto,), abstract_device=device)

    def _mesh(self, size):
        return kernels.make_mesh(described_devices(self.topology), size)

    def _on_devices(self, blueprint):
        mesh = self._mesh(blueprint.parts.devices)
        state = abstract_state(blueprint.parts, blueprint.limits, mesh)
        programs = dataclasses.replace(blueprint.programs, mesh=mesh, state=state)
        return dataclasses.replace(blueprint, programs=programs)
