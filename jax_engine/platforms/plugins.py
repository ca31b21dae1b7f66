"""Finds why JAX would not use this machine's accelerator. It does not start JAX."""

import os
from importlib import metadata
from typing import NamedTuple

from packaging.requirements import Requirement

from jax_engine.platforms.machine import Machine

# By JAX's name for a back end: the packages that provide it, and our extra that installs each.
_PLUGINS = {
    "tpu": {"libtpu": "tpu"},
    "cuda": {"jax-cuda13-plugin": "cuda", "jax-cuda12-plugin": "cuda12"},
}
PLUGIN_NAMES = {"tpu": "libtpu", "cuda": "JAX's CUDA plugin"}


class Fault(NamedTuple):
    """Something wrong with the installation, and what to do about it."""

    problem: str
    cure: str


def version_of(package: str) -> str | None:
    return next((each.version for each in metadata.distributions(name=package)), None)


def installed_plugins(backend: str) -> dict[str, str]:
    """Their versions, by name."""
    return {name: version for name in _PLUGINS[backend] if (version := version_of(name))}


def accelerators(machine: Machine) -> list[str]:
    """The back ends that the machine has devices for."""
    present = {"tpu": machine.tpu_chips(), "cuda": machine.has_nvidia_gpu()}
    return [backend for backend in _PLUGINS if present[backend]]


def is_excluded(backend: str) -> bool:
    named = os.environ.get("JAX_PLATFORMS")
    return bool(named) and backend not in str(named).split(",")


def mismatches(backend: str) -> list[Fault]:
    """pip upgrades JAX without its plugin, unless the plugin's extra is named."""
    wanted = {
        each.name: each.specifier for each in map(Requirement, metadata.requires("jax") or ())
    }
    return [
        Fault(
            f"{name} is {version}, and JAX {version_of('jax')} needs {name}{wanted[name]}",
            _install(_PLUGINS[backend][name]),
        )
        for name, version in installed_plugins(backend).items()
        if name in wanted and not wanted[name].contains(version, prereleases=True)
    ]


def why_unused(backend: str) -> Fault:
    """For a machine that has such a device, when JAX has started on the CPU."""
    problem = f"this machine has a {backend.upper()} device, and JAX is on the CPU"
    if not installed_plugins(backend):
        return Fault(f"{problem}: {PLUGIN_NAMES[backend]} is missing", _install(backend))
    if is_excluded(backend):
        return Fault(f"{problem}: JAX_PLATFORMS leaves it out", "unset JAX_PLATFORMS")
    cure = f"JAX_PLATFORMS={backend} shows why"
    return Fault(f"{problem}: {PLUGIN_NAMES[backend]} did not start", cure)


def _install(extra: str) -> str:
    return f"install jax-engine's [{extra}] extra, and restart Python"
