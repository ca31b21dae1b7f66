"""Builds programs for absent TPUs. Lowering needs nothing, and compiling needs libtpu."""

import dataclasses
import math
from typing import Any, NamedTuple

from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from jax_engine.models_flax.params.sharding import DATA_AXIS, MODEL_AXIS
from jax_engine.pallas_kernels.tpu_generations import GENERATIONS
from jax_engine.platforms.chips import GIB, TPUS
from jax_engine.platforms.hardware import Hardware
from jax_engine.platforms.topology import Topology
from jax_engine.programs.base import ProgramKey
from jax_engine.runner.compiler import Compiler
from jax_engine.tools.plan import compile
from jax_engine.tools.plan.topologies import described_devices
from tests.support import tpu_digests
from tests.support.compiling import lower_on, resolve

_ONE_DEVICE = Topology(model=1)


class Built(NamedTuple):
    lowered_text: str
    compiled: Any  # None if it was only lowered.


@dataclasses.dataclass
class Slice:
    topology: str  # As libtpu names it, such as v6e:2x2.
    compiles: bool
    record_property: Any  # pytest's.
    # False for the kernels' variants and sizes that docs/hardware.md calls only lowered.
    was_compiled: bool = True

    def __post_init__(self):
        name, _, shape = self.topology.partition(":")
        self.chip = TPUS[name.replace("tpu7x", "v7x")]
        self.generation = GENERATIONS[self.chip.generation]
        self.size = math.prod(map(int, shape.split("x")))

    def resolve(self, model_config, **options):
        hardware = Hardware(
            platform="tpu",
            name=self.chip.kinds[0],
            devices=self.size,
            memory_bytes=int(self.chip.memory_gib * GIB),
            generation=self.chip.generation,
        )
        return resolve(model_config, hardware, **options)

    def build(self, config, name, size):
        key = ProgramKey(name, size)
        return self._build(self.lower(config, key), lambda: self._on_devices(config).lower(key))

    def lower(self, config, key):
        return Compiler(config, self._abstract_mesh(config.topology)).lower(key, "tpu")

    def fallbacks(self, config):
        compiler = Compiler(config, self._abstract_mesh(config.topology))
        return [(kernels, portable.config) for kernels, portable in compiler.fallbacks()]

    def build_function(self, function, *arguments):
        return self._build(
            lower_on(self._abstract_mesh(_ONE_DEVICE), function, *arguments, platform="tpu"),
            lambda: lower_on(self._mesh(_ONE_DEVICE), function, *arguments),
        )

    def analyze(self, config):
        """Builds the largest program of each kind, and returns the compiler's account, if any."""
        account = compile.analyze(self._on_devices(config)) if self.compiles else None
        for program in config.programs.by_name.values():
            self._note(self.lower(config, program.key(program.buckets[-1])).as_text())
        return account

    def _build(self, lowered, lower_on_devices):
        built = Built(lowered.as_text(), lower_on_devices().compile() if self.compiles else None)
        self._note(built.lowered_text)
        return built

    def _note(self, lowered_text):
        for kernel, digest in tpu_digests.find(lowered_text):
            self.record_property(tpu_digests.PROPERTY, [kernel, digest, self.compiles])
            if self.was_compiled and not self.compiles:
                tpu_digests.assert_the_manual_is_true(kernel, digest)

    def _abstract_mesh(self, topology):
        device = AbstractDevice(self.chip.kinds[0], self.generation.cores, "tpu")
        axes, shape = (DATA_AXIS, MODEL_AXIS), (topology.data, topology.model)
        return AbstractMesh(shape, axes, (AxisType.Auto,) * 2, abstract_device=device)

    def _mesh(self, topology):
        return topology.make_mesh(described_devices(self.topology))

    def _on_devices(self, config):
        return Compiler(config, self._mesh(config.topology))
