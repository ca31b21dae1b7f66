import os
import resource
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import jax

from jax_engine.platforms.chips import GIB, chip_of
from jax_engine.platforms.machine import text_of


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """The devices that an engine is planned for, present or not, and their memory."""

    platform: str
    name: str
    devices: int
    memory_bytes: int  # Of each device. A CPU's virtual devices all have the same memory.
    held_bytes: int = 0  # Of that, before the engine starts.
    host_bytes: int | None = None  # Free for each device's offloaded weights, if it is known.
    host_held_bytes: int = 0
    hosts: int = 1
    generation: str = ""  # As in Chip.
    cores: int = 0  # As in Chip.

    @classmethod
    def of(cls, devices: Sequence[jax.Device], used: int) -> "Hardware":
        """An engine on the first `used` of `devices` has only what the fullest one leaves."""
        first = devices[0]
        here = [
            each for each in devices[:used] if each.process_index == first.client.process_index()
        ]
        own = here or [first]
        chip = chip_of(first.device_kind)
        known = cls(
            platform=first.platform,
            name=first.device_kind,
            devices=len(devices),
            memory_bytes=0,
            generation=getattr(first, "compute_capability", chip.generation if chip else ""),
            cores=getattr(first, "core_count", 0),
        )
        if chip is not None and not any(map(_statistics, own)):  # A described topology.
            return replace(known, memory_bytes=int(chip.memory_gib * GIB))
        resident = resident_bytes()
        return replace(
            known,
            memory_bytes=min(map(total_bytes, own)),
            held_bytes=max(map(bytes_in_use, own)),
            host_bytes=(host_memory() - resident) // len(own),
            host_held_bytes=resident,
        )


def total_bytes(device: jax.Device) -> int:
    return _statistics(device).get("bytes_limit") or host_memory()


def bytes_in_use(device: jax.Device) -> int:
    statistics = _statistics(device)
    return statistics["bytes_in_use"] if statistics else resident_bytes()


def host_memory(
    groups: Path = Path("/sys/fs/cgroup"), own: Path = Path("/proc/self/cgroup")
) -> int:
    """The machine's, within the limits of the process's cgroup and of those above it."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    paths = {line.rpartition(":")[2].lstrip("/") for line in text_of(own).splitlines()}
    for folder in {above for path in {"", *paths} for above in (Path(path), *Path(path).parents)}:
        for file in (
            groups / folder / "memory.max",
            groups / "memory" / folder / "memory.limit_in_bytes",
        ):
            if (text := text_of(file)).isdigit():
                limits.append(int(text))
    return min(limits)


def resident_bytes() -> int:
    if fields := text_of(Path("/proc/self/statm")).split():
        return int(fields[1]) * resource.getpagesize()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else 1024 * peak


def _statistics(device: jax.Device) -> dict[str, int]:
    if device.platform == "cpu":
        return {}
    try:
        return device.memory_stats() or {}
    except jax.errors.JaxRuntimeError:
        return {}
