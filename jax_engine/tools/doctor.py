"""`doctor`, and what it returns. JAX is imported late, because it may be what is broken."""

import collections
import os
import platform
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from typing import Any

from jax_engine.errors import OutOfMemoryError, first_line
from jax_engine.options import EngineOptions
from jax_engine.platforms import plugins
from jax_engine.platforms.machine import Machine
from jax_engine.platforms.plugins import Fault
from jax_engine.utils import checks
from jax_engine.utils.display import Shown
from jax_engine.version import __version__

_PACKAGES = (
    *("jax", "jaxlib", "libtpu", "jax-cuda12-plugin", "jax-cuda13-plugin", "flax", "numpy"),
    *("transformers", "orbax-checkpoint", "torch", "torch-xla", "grpcio"),
)
_START_JAX = "import jax; jax.local_devices()"
_START_SECONDS = 60
# Stands in for a model. Its head size and dtype are the usual ones.
_USUAL_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "torch_dtype": "bfloat16",
    "vocab_size": 1024,
    "hidden_size": 1024,
    "intermediate_size": 1024,
    "num_hidden_layers": 1,
    "num_attention_heads": 8,
    "max_position_embeddings": 256,
}


@dataclass(kw_only=True)
class Diagnosis(Shown):
    """What `doctor` found: versions, devices, kernels and faults."""

    versions: dict[str, str]
    devices: list[str] = field(default_factory=list)
    kernels: dict[str, str] = field(default_factory=dict)  # Each one's name, and why it is chosen.
    faults: list[Fault] = field(default_factory=list)

    def __str__(self) -> str:
        sections = {
            "Versions": [f"{name:<19}{version}" for name, version in self.versions.items()],
            "Devices": self.devices,
            "Kernels": [f"{name:<19}{choice}" for name, choice in self.kernels.items()],
            "Faults": [f"{problem}\n    Cure: {cure}" for problem, cure in self.faults] or ["none"],
        }
        return "\n\n".join("\n  ".join([name, *own]) for name, own in sections.items() if own)


def doctor(model: str | os.PathLike[str] | None = None, **options: Any) -> Diagnosis:
    """Examines this installation. The kernels are those that `LLM(model, **options)` would use."""
    chosen = EngineOptions.from_keywords(**options)
    name = checks.optional(checks.path)("model", model)
    report, machine = Diagnosis(versions=_versions()), Machine()
    backends = plugins.accelerators(machine)
    report.faults += [fault for backend in backends for fault in plugins.mismatches(backend)]
    uses_tpu = plugins.installed_plugins("tpu") and not plugins.is_excluded("tpu")
    if "tpu" in backends and uses_tpu and (obstacles := _tpu_obstacles(machine)):
        report.faults += obstacles
        return report
    try:
        import jax

        devices = jax.local_devices()
    except Exception as error:  # A plugin or a driver can raise anything.
        report.faults.append(_start_fault(first_line(error)))
        return report

    kinds = collections.Counter(f"{each.device_kind} ({each.platform})" for each in devices)
    report.devices = [f"{count} x {kind}" for kind, count in kinds.items()]
    if devices[0].platform == "cpu":
        report.faults += map(plugins.why_unused, backends)
        report.faults += _library_faults()
    try:
        _examine_kernels(report, name, chosen, devices)
    except ImportError as error:
        problem = f"a package is missing, or does not suit this JAX: {first_line(error)}"
        report.faults.append(Fault(problem, "install jax-engine again, and restart Python"))
    except OutOfMemoryError as error:
        report.faults.append(Fault(str(error), "`jax-engine plan` shows where the memory goes"))
    return report


def _versions() -> dict[str, str]:
    versions = {"jax-engine": __version__}
    versions["Python"] = f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    return versions | {name: found for name in _PACKAGES if (found := plugins.version_of(name))}


def _tpu_obstacles(machine: Machine) -> list[Fault]:
    """What would keep JAX waiting."""
    holders = machine.tpu_holders()
    if holders.pop(os.getpid(), None) is not None:
        return []
    if holders:
        return [
            Fault(
                f"process {number} ({command}) holds the TPU, which only one process can use",
                f"stop it with `kill {number}`, or restart the notebook whose kernel it is",
            )
            for number, command in holders.items()
        ]
    try:  # In a process of its own, because nothing interrupts libtpu's wait.
        command = [sys.executable, "-P", "-c", _START_JAX]
        subprocess.run(command, capture_output=True, timeout=_START_SECONDS)
    except subprocess.TimeoutExpired:
        problem = (
            f"the TPU did not start in {_START_SECONDS} s. On a slice of several hosts, libtpu "
            "waits for all of them, whatever num_processes is"
        )
        return [Fault(problem, "run this on every host of the slice at the same time")]
    return []


def _start_fault(cause: str) -> Fault:
    cure = "check JAX_PLATFORMS, and reinstall JAX with its plugin: pip install -U 'jax[tpu]', or "
    cure += "'jax[cuda13]', or 'jax'"
    if any(sign in cause for sign in ("in use", "busy", "lockfile")):
        cure = "another process holds the TPU: `sudo lsof /dev/accel* /dev/vfio/*` names it. If "
        cure += "none does, remove /tmp/libtpu_lockfile"
    return Fault(f"JAX cannot start: {cause}", cure)


def _library_faults() -> list[Fault]:
    from jax_engine.pallas_kernels.cpu import library

    if library.instruction_sets():
        return []
    problem = "were not built" if library.library_path() is None else "do not load on this system"
    cure = "reinstall jax-engine with pip's --force-reinstall --no-deps --no-cache-dir -v"
    if not any(map(shutil.which, ("c++", "g++", "clang++"))):
        cure = f"install a C++20 compiler, such as g++ 11 or later, and {cure}"
    return [Fault(f"the CPU kernels {problem}, so the engine is slower", cure)]


def _examine_kernels(
    report: Diagnosis, model: str | None, options: EngineOptions, devices: list[Any]
) -> None:
    from jax_engine.config.advice import require_fit
    from jax_engine.config.engine_config import resolve_config
    from jax_engine.config.source import ModelSource
    from jax_engine.loaders.description import ModelDescription
    from jax_engine.platforms import kernels as backend
    from jax_engine.platforms.hardware import Hardware
    from jax_engine.platforms.topology import Topology
    from jax_engine.runner import self_check

    description = ModelDescription(_USUAL_CONFIG, options.quantization)
    if model is not None:
        description = ModelSource(model, options).description
    mesh = Topology.of(options).make_mesh(devices)
    config = resolve_config(description, options, Hardware.of(devices, mesh.size))
    require_fit(config, description.config, options)
    context, hardware = config.context, config.hardware
    failed = self_check.find_faults(config, mesh.local_devices[0])
    choices = {
        "attention": backend.settle_attention(options, context.attention, hardware),
        "matmul": backend.settle_matmul(options, context.matmul.dtype, hardware),
    }
    for kind, choice in choices.items():
        name, why = getattr(context, kind).name, choice.why
        if cause := failed.get(f"{kind}_backend"):
            problem = f"the {name} {kind} kernel failed its check: {cause}"
            report.faults.append(Fault(problem, "upgrade JAX and its plugin, or report this"))
            name, why = "xla", "the tuned kernel failed its check"
        report.kernels[kind] = f"{name}, because {why}"
