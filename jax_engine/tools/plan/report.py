"""`plan`, and what it returns."""

import contextlib
import dataclasses
import os
from dataclasses import dataclass
from typing import Any

from jax_engine.config import advice
from jax_engine.config.engine_config import TOWER_LEFT_OUT, EngineConfig, resolve_config
from jax_engine.config.source import ModelSource
from jax_engine.errors import InvalidInputError
from jax_engine.loaders.description import ModelDescription
from jax_engine.memory.plan import MemoryPlan, size
from jax_engine.options import EngineOptions
from jax_engine.platforms.topology import Topology
from jax_engine.tools.plan.compile import Compiled, compile_for
from jax_engine.tools.plan.speed import SpeedLimits, find_limits
from jax_engine.tools.plan.splits import Split, find_splits, table_lines
from jax_engine.tools.plan.targets import LOCAL, Target, find_target, gpu_memory_fraction
from jax_engine.utils import checks
from jax_engine.utils.display import Shown


@dataclass(frozen=True, kw_only=True)
class PlanReport(Shown):
    """Whether a model fits a target, where its memory goes, and its speed limits."""

    target: str
    tensor_parallel_size: int
    dtype: str
    fits: bool
    problem: str | None
    changes: list[dict[str, Any]]  # Each set of options is enough to make it fit.
    max_model_len: int
    memory: MemoryPlan
    speed_limits: SpeedLimits
    compiled: Compiled | None
    notes: list[str]
    data_parallel_size: int = 1
    splits: list[Split] = dataclasses.field(default_factory=list)  # Of several accelerators.

    def __str__(self) -> str:
        replicas = f"{self.data_parallel_size} replicas of " * (self.data_parallel_size > 1)
        lines = [
            f"{self.target}: {replicas}{self.tensor_parallel_size} device(s), {self.dtype}",
            "",
        ]
        lines += [str(self.memory), "", *self._speed_lines(), ""]
        if self.splits:
            lines += [*table_lines(self.splits), ""]
        if self.compiled is not None and self.compiled.refusal is None:
            compiled = self.compiled
            lines += [
                f"The {compiled.compiler} compiler's account",
                f"  in all            {size(compiled.total_bytes):>12}"
                f"  planned {size(self.memory.total_bytes)}",
                f"  step temporaries  {size(compiled.temporary_bytes):>12}",
                f"  offloaded weights {size(compiled.offloaded_bytes):>12}",
                "",
            ]
        lines += self.notes
        if self.fits:
            return "\n".join([*lines, f"It fits, with max_model_len {self.max_model_len:,}."])
        lines.append(f"It does not fit: {self.problem}.")
        lines.append("Any of these makes it fit:" if self.changes else "No option makes it fit.")
        for change in self.changes:
            flags = (f"--{name.replace('_', '-')} {value}" for name, value in change.items())
            lines.append("  " + " ".join(flag.removesuffix(" True") for flag in flags))
        return "\n".join(lines)

    def _speed_lines(self) -> list[str]:
        limits = self.speed_limits
        source = "measured here" if limits.is_measured else "the maker's figure"
        return [
            "Upper limits on tokens per second (not predictions)",
            f"  one request       {limits.one_request:>12,.0f}"
            f"  by bandwidth: {limits.bandwidth / 1e9:,.0f} GB/s a device, {source}",
            f"  any batch         {limits.any_batch:>12,.0f}"
            f"  by compute: {limits.flops / 1e12:,.3g} TFLOP/s a device, {source}",
        ]


def plan(
    model: str | os.PathLike[str], target: str = LOCAL, *, compile: bool = False, **options: Any
) -> PlanReport:
    """Whether `LLM(model, **options)` fits `target`. Of the model, only config.json is needed.

    `tensor_parallel_size` defaults to all the devices of a named target that the replicas leave.
    """
    chosen = EngineOptions.from_keywords(**options)
    found = find_target(checks.text("target", target), Topology.of(chosen).num_devices)
    devices = found.hardware.devices
    if "tensor_parallel_size" not in options and found.name != LOCAL:
        each = max(1, devices // chosen.data_parallel_size)
        chosen = dataclasses.replace(chosen, tensor_parallel_size=each)
    if (topology := Topology.of(chosen)).num_devices > devices:
        raise InvalidInputError(f"{topology}, but {found.name} has {devices} device(s)")
    if checks.flag("compile", compile) and found.topology is None:
        raise InvalidInputError(f"compile needs a target such as v6e-4 or h100, not {found.name!r}")

    description = ModelSource(checks.path("model", model), chosen).description
    config = resolve_config(description, chosen, found.hardware)
    problem, changes, compiled = config.problem, [], None
    if problem is not None:
        changes = advice.find_changes(description.config, chosen, found.hardware)
        changes += _larger_target(description, chosen, found)
    elif compile and found.topology is not None:
        compiled = compile_for(found.topology, found.hardware, description.config, chosen)
        problem = compiled.refusal and f"the compiler says: {compiled.refusal}"
        # NVIDIA's compiler accepts a program of any size.
        if problem is None and compiled.total_bytes > config.memory.device_bytes:
            problem = f"the compiled programs need {size(compiled.total_bytes)}"
    can_split = devices > 1 and not config.platform.is_cpu  # A CPU's devices share its cores.
    return PlanReport(
        target=found.name,
        tensor_parallel_size=chosen.tensor_parallel_size,
        dtype=config.context.matmul.dtype.name,
        fits=problem is None,
        problem=problem,
        changes=changes,
        max_model_len=config.max_model_len,
        memory=config.memory,
        speed_limits=find_limits(config, found),
        compiled=compiled,
        notes=_notes(config, chosen, found)
        + [f"Note: {TOWER_LEFT_OUT}."] * bool(description.vision and not config.spec.vision),
        data_parallel_size=chosen.data_parallel_size,
        splits=find_splits(description, chosen, found.hardware) if can_split else [],
    )


def _larger_target(
    model: ModelDescription, options: EngineOptions, target: Target
) -> list[advice.Change]:
    for name in target.larger:
        hardware = find_target(name, 1).hardware
        each = hardware.devices // options.data_parallel_size
        changed = dataclasses.replace(options, tensor_parallel_size=each)
        with contextlib.suppress(InvalidInputError):  # It has more devices than experts.
            if advice.is_useful(resolve_config(model, changed, hardware), changed):
                return [{"target": name, "tensor_parallel_size": each}]
    return []


def _notes(config: EngineConfig, options: EngineOptions, target: Target) -> list[str]:
    notes, longest = [], config.spec.usual_length
    if target.hardware.platform == "gpu":
        notes.append(
            f"JAX takes {gpu_memory_fraction():.0%} of a card's memory; "
            "XLA_PYTHON_CLIENT_MEM_FRACTION changes that."
        )
    if config.memory.offloaded_bytes:
        notes.append("Offloaded weights cross the host's link in each step, which is far slower.")
    if not (config.problem or options.max_model_len) and config.max_model_len < longest:
        notes.append(f"max_model_len is lowered from {longest:,} to what the KV pool holds.")
    return notes
