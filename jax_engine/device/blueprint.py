"""Everything about an engine that needs no weights: its sizes, its mesh and its programs."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax

from jax_engine.device import advice, backend
from jax_engine.device.batch import BatchFormat
from jax_engine.device.hardware import Hardware
from jax_engine.device.memory import MemoryPlan, size
from jax_engine.device.programs import Programs
from jax_engine.device.sizing import size_up
from jax_engine.device.state import abstract_state
from jax_engine.device.step import StepFunctions
from jax_engine.errors import OutOfMemoryError
from jax_engine.loaders.checkpoint import Checkpoint
from jax_engine.loaders.model import Description
from jax_engine.models_flax.parts import Parts
from jax_engine.options import EngineOptions
from jax_engine.scheduling.scheduler import Limits


@dataclass(frozen=True)
class Blueprint:
    hardware: Hardware
    parts: Parts
    limits: Limits
    memory: MemoryPlan
    programs: Programs


def draw_up(
    description: Description,
    options: EngineOptions,
    devices: Sequence[jax.Device],
    checkpoint: Checkpoint | None = None,
    hardware: Hardware | None = None,  # By default, that of the devices.
    in_order: bool = False,  # The mesh is the devices as they are given.
) -> Blueprint:
    """A checkpoint's tensors have the last word on names, and on which modules are quantized."""
    count = options.tensor_parallel_size
    mesh = backend.mesh_in_order(devices) if in_order else backend.make_mesh(devices, count)
    hardware = hardware or Hardware.of(devices, mesh.size)
    model = checkpoint or description
    sizing = size_up(model.spec, model.layout, options, hardware)
    parts, limits, memory, platform = sizing.parts, sizing.limits, sizing.memory, hardware.platform
    if sizing.problem is not None:
        changes = advice.find_changes(description.config, options, hardware)
        raise OutOfMemoryError(
            f"{sizing.problem}, on {hardware.name} ({size(memory.device_bytes)} in all, of which "
            f"{size(memory.held_bytes)} was held before the engine started); "
            + advice.describe(changes)
        )

    sampler = backend.choose_sampler(options, parts.spec.vocab_size, platform)
    pooler = parts.spec.pooler
    pooling = options.pooling.seq_pooling_type or (pooler.sequence_pooling if pooler else None)
    programs = Programs(
        functions=StepFunctions(
            format=BatchFormat(limits),
            sampler=sampler,
            pooling=pooling or "LAST",
            debug_nans=options.debug_nans,
        ),
        mesh=mesh,
        parts=parts,
        model=sizing.model,
        state=abstract_state(parts, limits, mesh),
        token_buckets=backend.choose_buckets(parts.matmul, platform, limits.max_tokens),
        row_buckets=backend.choose_buckets(parts.matmul, platform, limits.max_seqs),
        compiler_options=backend.compiler_options(platform),
        optional_kernels=tuple(
            name
            for name in ("attention", "matmul")
            if getattr(options, f"{name}_backend") == "auto"
        ),
    )
    return Blueprint(hardware, parts, limits, memory, programs)
