"""The hardware that a name such as `v6e-4` or `h100` stands for."""

import os
import re
from dataclasses import dataclass

import jax

from jax_engine.errors import InvalidInputError
from jax_engine.platforms.chips import GIB, GPUS, TPUS, Chip, chip_of
from jax_engine.platforms.hardware import Hardware

LOCAL = "local"
# By the number in a slice's name: its JAX devices, and the compiler's topology.
_FLAT = {1: "2x2", 4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16", 256: "16x16"}
_CUBIC = {8: "2x2x1", 16: "2x2x2", 32: "2x2x4", 64: "2x4x4", 128: "4x4x4", 256: "4x4x8"}
_SLICES = {
    "v4": {cores: (cores // 2, f"v4:{shape}") for cores, shape in _CUBIC.items()},
    "v5e": {chips: (chips, f"v5e:{shape}") for chips, shape in _FLAT.items()},
    "v5p": {cores: (cores // 2, f"v5p:{shape}") for cores, shape in _CUBIC.items()},
    "v6e": {chips: (chips, f"v6e:{shape}") for chips, shape in _FLAT.items()},
    "v7x": {cores: (cores, f"tpu7x:{shape}") for cores, shape in {2: "2x2x1", **_CUBIC}.items()},
}
_ALIASES = {"v5litepod": "v5e", "tpu7x": "v7x"}
_MOST_CARDS = 8


@dataclass(frozen=True)
class Target:
    """The hardware that a plan is made for."""

    name: str
    hardware: Hardware
    chip: Chip | None
    topology: str | None = None
    larger: tuple[str, ...] = ()  # Targets with more of the same chip, smallest first.


def find_target(given: str, num_devices: int) -> Target:
    name = given.strip().lower()
    if name == LOCAL:
        devices = jax.devices()
        hardware = Hardware.of(devices, num_devices)
        return Target(name, hardware, chip_of(devices[0].device_kind))

    match = re.fullmatch(r"(.+)-([0-9]{1,4})", name)
    kind, count = (match[1], int(match[2])) if match else (name, 1)
    kind = _ALIASES.get(kind, kind)
    if kind in GPUS and 1 <= count <= _MOST_CARDS:
        larger = tuple(f"{kind}-{cards}" for cards in (2, 4, 8) if cards > count)
        hardware = _hardware(name, GPUS[kind], count)
        return Target(name, hardware, GPUS[kind], f"{kind}:{count}", larger)
    if match and count in _SLICES.get(kind, ()):
        number, topology = _SLICES[kind][count]
        larger = tuple(f"{kind}-{each}" for each in _SLICES[kind] if each > count)
        return Target(name, _hardware(name, TPUS[kind], number), TPUS[kind], topology, larger)

    known = [f"{kind}-{count}" for count in _SLICES.get(kind, ())] or [
        *(LOCAL, *(f"{tpu}-N" for tpu in TPUS), *GPUS),
        f"or a card's name and -N for up to {_MOST_CARDS} of them",
    ]
    raise InvalidInputError(f"there is no target {given!r}; these are: {', '.join(known)}")


def gpu_memory_fraction() -> float:
    """JAX uses only this share of a GPU's memory."""
    names = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
    name = next((name for name in names if os.environ.get(name)), names[1])
    try:
        return min(1.0, float(os.environ.get(name) or 0.75))
    except ValueError:
        raise InvalidInputError(f"{name} must be a number, not {os.environ[name]!r}") from None


def _hardware(name: str, chip: Chip, devices: int) -> Hardware:
    memory = chip.memory_gib * GIB * (gpu_memory_fraction() if chip.platform == "gpu" else 1)
    return Hardware(
        platform=chip.platform,
        name=name,
        devices=devices,
        memory_bytes=int(memory),
        generation=chip.generation,
        cores=chip.cores,
    )
