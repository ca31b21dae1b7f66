"""Keeps compiled programs between runs, in a folder that only this user can write.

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
import tempfile
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import flax
import jax
import ml_dtypes
import numpy as np
from jax.experimental import serialize_executable

from jax_engine.console import logger, notice
from jax_engine.errors import first_line

VARIABLE = "JAX_ENGINE_CACHE_DIR"
MOST_BYTES = 4 * 2**30
_PROGRAM, _TRACE = ".program", ".trace"
_DIGEST_BYTES = 32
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
    if (folder := _private_folder()) is None:
        return lower().compile()
    compiler = _describe_compiler(devices), options
    shortcut = folder / (_digest(description, _describe_tracer(), compiler) + _TRACE)
    # Loading and saving go through pickle and a PJRT plugin, which can raise anything.
    with contextlib.suppress(Exception):
        return _load(folder, pickle.loads(_read(shortcut)), devices)

    lowered = lower()
    # A callback, as an interpreted kernel has, is an address in this process.
    if "python_cpu_callback" in (text := lowered.as_text()):
        return lowered.compile()
    trace = _Trace(_digest(text, compiler) + _PROGRAM, lowered.in_tree, lowered.out_tree)
    try:
        loaded = _load(folder, trace, devices)
    except Exception as error:
        logger.debug("jax-engine: compiling, because %s", first_line(error))
        loaded = None
    compiled = loaded or lowered.compile()
    try:
        if loaded is None:
            _write(folder / trace.program, serialize_executable.serialize(compiled)[0])
        if description is not None:
            _write(shortcut, pickle.dumps(trace))
    except Exception as error:
        cause = error.strerror if isinstance(error, OSError) else first_line(error)
        notice(f"compiled programs cannot be kept in {folder}: {cause}")
    return compiled


def _digest(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def _digest_source() -> str:
    """Of the whole package, because a trace may take a constant or a function from any part."""
    root, digests = Path(__file__).parents[1], {}
    for folder, _, names in os.walk(root, followlinks=True):  # In a clone, some parts are links.
        for path in (Path(folder, name) for name in names if name.endswith(_SOURCE_SUFFIXES)):
            if path.is_file():  # An editor's lock is a link to nothing.
                digests[str(path.relative_to(root))] = hashlib.sha256(path.read_bytes()).digest()
    return _digest(sorted(digests.items()))


# At import, because the files may be upgraded or edited while this process runs.
_SOURCE = _digest_source()


def _describe_tracer() -> str:
    versions = [module.__version__ for module in (jax, flax, ml_dtypes, np)]
    return repr((_SOURCE, versions, sorted(jax.config.values.items())))


def _private_folder() -> Path | None:
    """A program is code, so none is taken from a folder that another user could write to."""
    named = os.environ.get(VARIABLE)
    if named == "":
        return None
    try:
        base = Path(named or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "jax-engine"))
        folder = base.expanduser() / "programs"
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if _is_private(folder.stat()):
            return folder
        cause = f"other users can write to {folder}"
    except (OSError, RuntimeError) as error:  # The second is for a user who has no home.
        cause = first_line(error)
    notice(f"compiled programs are not kept ({VARIABLE} names a folder for them): {cause}")
    return None


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


def _describe_compiler(devices: Sequence[jax.Device]) -> str:
    client, settings = devices[0].client, jax.config.values
    facts = (
        [metadata.version(name) for name in ("jax", "jaxlib")],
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


def _checksum(path: Path, payload: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + payload).digest()


def _load(folder: Path, trace: _Trace, devices: Sequence[jax.Device]) -> jax.stages.Compiled:
    return serialize_executable.deserialize_and_load(
        _read(folder / trace.program), trace.in_tree, trace.out_tree, devices[0].client, devices
    )


def _read(path: Path) -> bytes:
    with path.open("rb") as file:
        checksum, payload = file.read(_DIGEST_BYTES), file.read()
        if not _is_private(os.fstat(file.fileno())) or checksum != _checksum(path, payload):
            raise ValueError(f"{path} is damaged, or another user's")
    with contextlib.suppress(OSError):
        path.touch()
    return payload


def _write(path: Path, payload: bytes) -> None:
    # Under another name first, so that no other process reads half of it.
    handle, partial = tempfile.mkstemp(path.suffix, dir=path.parent)
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(_checksum(path, payload) + payload)
        Path(partial).replace(path)
    finally:
        Path(partial).unlink(missing_ok=True)
    with contextlib.suppress(FileNotFoundError):  # Another process is pruning too.
        _prune(path.parent)


def _prune(folder: Path) -> None:
    """Keeps the most recently used."""
    own = (path for path in folder.iterdir() if path.suffix in (_PROGRAM, _TRACE))
    files, total = {path: path.stat() for path in own}, 0
    for path in sorted(files, key=lambda each: -files[each].st_mtime_ns):
        total += files[path].st_size
        if total > MOST_BYTES:
            path.unlink()
