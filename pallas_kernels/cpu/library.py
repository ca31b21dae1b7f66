"""Loads the compiled kernels and registers them with XLA."""

import ctypes
import functools
import importlib.util
import itertools
import math
import os
import threading
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

MATMUL = "jax_engine_matmul"
ATTENTION = "jax_engine_attention"
DELTA_NET = "jax_engine_delta_net"
CUTOFF = "jax_engine_cutoff"
RESERVE = "jax_engine_reserve"
DTYPES = (jnp.dtype(jnp.float32), jnp.dtype(jnp.bfloat16))

# Columns in a panel and in a strip: see src/kernels.h.
PANEL = 16
STRIP = 32

_loading = threading.Lock()


def instruction_sets() -> tuple[str, ...]:
    """What this processor can run, fastest first. Empty if the library was not built."""
    with _loading:
        return _load()


def word_dtype(dtype: DTypeLike) -> np.dtype:
    """Panels are stored as 32-bit words, which XLA never widens or copies."""
    return np.dtype(np.float32 if jnp.dtype(dtype) == jnp.float32 else np.uint32)


def per_word(dtype: DTypeLike) -> int:
    return 4 // jnp.dtype(dtype).itemsize


def usable_cores(cgroup_limit: Path = Path("/sys/fs/cgroup/cpu.max")) -> int:
    """The cores that the process may run on, within its container's quota."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    try:
        quota, period = cgroup_limit.read_text().split()
        return min(cores, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):  # No cgroup, or a quota of "max".
        return cores


def library_path() -> str | None:
    module = importlib.util.find_spec("jax_engine.pallas_kernels.cpu._kernels")
    return module.origin if module else None


@functools.cache
def _load() -> tuple[str, ...]:
    path = library_path()
    if path is None:
        return ()
    try:
        library = ctypes.CDLL(path)
    except OSError:  # Built on another system, against a newer C++ runtime.
        return ()
    for name in (MATMUL, ATTENTION, DELTA_NET, CUTOFF, RESERVE):
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(library[name]), platform="cpu")
    library.jax_engine_start_threads(usable_cores())
    name_of = library.jax_engine_instruction_set
    name_of.argtypes, name_of.restype = [ctypes.c_size_t], ctypes.c_char_p
    names = itertools.takewhile(bool, map(name_of, itertools.count()))
    return tuple(name.decode() for name in names)
