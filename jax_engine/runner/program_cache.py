"""Keeps compiled programs between runs.

A program's key is its whole lowered text, with everything else that the compiler goes by, so
nothing has to remember which options matter. Tracing takes time too, so a second file leads to that
key from all that the trace was made of. Whatever goes wrong here costs a compile, and no more.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import platform
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import flax
import jax
import jaxlib.version
import ml_dtypes
import numpy as np
from jax.experimental import serialize_executable

from jax_engine.console import logger, notice
from jax_engine.errors import first_line
from jax_engine.utils import disk_cache

_SOURCE_SUFFIXES = (".py", ".json", ".so")


class _Trace(NamedTuple):
    """What it takes to load a program without tracing it again."""

    program: str  # The name of its file.
    in_tree: Any
    out_tree: Any


def compile_or_load(
    lower: Callable[[], jax.stages.Lowered],
    devices: Sequence[jax.Device],
    description: str | None = None,  # Of every value that `lower` depends on.
    options: dict[str, Any] | None = None,  # The compiler options that `lower` sets.
) -> jax.stages.Compiled:
    if (folder := disk_cache.private_folder()) is None:
        return lower().compile()
    compiler = _describe_compiler(devices), options
    shortcut = folder / (
        disk_cache.digest(description, _describe_tracer(), compiler) + disk_cache.TRACE
    )
    # Loading and saving go through pickle and a PJRT plugin, which can raise anything.
    with contextlib.suppress(Exception):
        return _load(folder, pickle.loads(disk_cache.read(shortcut)), devices)

    lowered = lower()
    # A callback, as an interpreted kernel has, is an address in this process.
    if "python_cpu_callback" in (text := lowered.as_text()):
        return lowered.compile()
    trace = _Trace(
        disk_cache.digest(text, compiler) + disk_cache.PROGRAM, lowered.in_tree, lowered.out_tree
    )
    try:
        loaded = _load(folder, trace, devices)
    except Exception as error:
        logger.debug("jax-engine: compiling, because %s", first_line(error))
        loaded = None
    with _recorded_events() as events:
        compiled = loaded or lowered.compile()
    # A CPU program that JAX's own cache has loaded would be saved without its machine code.
    if "/jax/compilation_cache/cache_hits" in events:
        return compiled
    try:
        if loaded is None:
            disk_cache.write(folder / trace.program, serialize_executable.serialize(compiled)[0])
        if description is not None:
            disk_cache.write(shortcut, pickle.dumps(trace))
    except Exception as error:
        cause = error.strerror if isinstance(error, OSError) else first_line(error)
        notice(f"compiled programs cannot be kept in {folder}: {cause}")
    return compiled


@contextlib.contextmanager
def _recorded_events() -> Iterator[set[str]]:
    events: set[str] = set()

    def listen(event: str, **_: str | int) -> None:
        events.add(event)

    jax.monitoring.register_event_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_listener(listen)


def _digest_source() -> str:
    """Of the whole package, because a trace may take a constant or a function from any part."""
    root, digests = Path(__file__).parents[1], {}
    for folder, _, names in os.walk(root, followlinks=True):  # In a clone, some parts are links.
        for path in (Path(folder, name) for name in names if name.endswith(_SOURCE_SUFFIXES)):
            if path.is_file():  # An editor's lock is a link to nothing.
                digests[str(path.relative_to(root))] = hashlib.sha256(path.read_bytes()).digest()
    return disk_cache.digest(sorted(digests.items()))


# At import, because the files may be upgraded or edited while this process runs.
_SOURCE = _digest_source()


def _describe_tracer() -> str:
    versions = [module.__version__ for module in (jax, flax, ml_dtypes, np)]
    return repr((_SOURCE, versions, sorted(jax.config.values.items())))


def _describe_compiler(devices: Sequence[jax.Device]) -> str:
    client, settings = devices[0].client, jax.config.values
    facts = (
        (jax.__version__, jaxlib.version.__version__),
        (client.platform, client.platform_version, client.device_count(), client.process_index()),
        [(repr(each), each.device_kind) for each in devices],
        [os.environ.get(name) for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")],
        sorted((name, value) for name, value in settings.items() if _steers_compiler(name)),
        _processor() if client.platform == "cpu" else None,
    )
    return repr(facts)


def _steers_compiler(setting: str) -> bool:
    return any(
        part in setting for part in ("optimization", "effort", "_level", "partitioner", "xla")
    )


@functools.cache
def _processor() -> list[str]:
    """XLA compiles for the instructions of this processor, and a home folder may be shared."""
    try:
        first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
    except OSError:
        return [platform.machine(), platform.node()]
    return [line for line in first if line.startswith(("model", "flags", "Features", "CPU part"))]


def _load(folder: Path, trace: _Trace, devices: Sequence[jax.Device]) -> jax.stages.Compiled:
    return serialize_executable.deserialize_and_load(
        disk_cache.read(folder / trace.program),
        trace.in_tree,
        trace.out_tree,
        devices[0].client,
        devices,
    )
