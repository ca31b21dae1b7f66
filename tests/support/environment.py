"""Settings that must be in place before JAX starts."""

import atexit
import gc
import os
import shutil
import tempfile
import threading
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

USERS_XLA_FLAGS = os.environ.setdefault("USERS_XLA_FLAGS", os.environ.get("XLA_FLAGS", ""))
_IS_OLDEST_JAX = metadata.version("jaxlib").startswith("0.10.")
# Each option's value for quick compiling, and XLA's default.
XLA_OPTIONS = {
    "xla_backend_optimization_level": (0, 3),
    "xla_llvm_disable_expensive_passes": (True, False),
    "xla_cpu_parallel_codegen_split_count": (1, 32),
}
if _IS_OLDEST_JAX:  # Later ones have no such option.
    XLA_OPTIONS["xla_cpu_use_fusion_emitters"] = (False, True)


def compile_quickly():
    """Tests of logic spend most of their time in LLVM. See also the `default_compiler` fixture."""
    os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"  # Lowering would walk the stack often.
    # Even with no folder, JAX's own cache would hash every program.
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "0"
    if not find_spec("libtpu"):  # It would read the same flags.
        flags = (f"--{name}={quick}".lower() for name, (quick, _) in XLA_OPTIONS.items())
        os.environ["XLA_FLAGS"] = " ".join([*flags, USERS_XLA_FLAGS])


def pass_numpy_to_callbacks():
    """Pallas's interpreters make a callback for each access to memory. Turning the arguments into
    JAX's arrays, and back, would take half of their time."""
    import jax
    import numpy as np
    from jax._src import callback  # noqa: TID251 - if it changes, the tests only slow down
    from jax._src.pallas.mosaic_gpu.interpret import shared_memory  # noqa: TID251

    from_jax = getattr(shared_memory, "_to_int", None)

    def call(*arguments, callback, **_):
        return jax.tree.map(np.asarray, callback(*map(np.array, arguments)))

    def to_int(value):
        return value.item() if isinstance(value, np.ndarray) else from_jax(value)

    callback.io_callback_impl, shared_memory._to_int = call, to_int


def reuse_mlir_contexts():
    """JAX 0.10 loads every dialect again for each program. Later ones keep a context for ten."""
    from jax._src.interpreters import mlir  # noqa: TID251 - only for that one version

    def contexts(make=mlir.make_ir_context):
        while True:
            yield from [make()] * 10

    own = threading.local()
    if _IS_OLDEST_JAX:
        mlir.make_ir_context = lambda: next(vars(own).setdefault("contexts", contexts()))


def collect_rarely():
    """Tracing makes many objects, and each full collection would walk all of JAX and torch."""
    gc.freeze()
    gc.set_threshold(20_000)


def use_virtual_cpus():
    os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4")
    _keep_libtpu_offline()
    _share_compiled_programs()


def use_the_accelerator_if_any():
    """Looks for device files, because asking JAX would let libtpu call a metadata server."""
    devices = Path("/dev")
    has_tpu = find_spec("libtpu") and any(
        [*devices.glob("accel[0-9]*"), *devices.glob("vfio/[0-9]*")]
    )
    has_gpu = find_spec("jax_plugins") and (devices / "nvidiactl").exists()
    if os.environ.get("JAX_PLATFORMS") == "cpu" or not (has_tpu or has_gpu):
        use_virtual_cpus()
    elif not has_tpu:
        os.environ["JAX_PLATFORMS"] = "cuda,cpu"
        _keep_libtpu_offline()


def _keep_libtpu_offline():
    os.environ.update(
        TPU_SKIP_MDS_QUERY="1",
        TPU_WORKER_HOSTNAMES="localhost",
        TPU_ACCELERATOR_TYPE="v5litepod-4",
        ALLOW_MULTIPLE_LIBTPU_LOAD="1",
    )


def _share_compiled_programs():
    """Many tests build the same programs. The cache lasts for one run, and its workers share it."""
    if "JAX_ENGINE_CACHE_DIR" not in os.environ:
        folder = os.environ["JAX_ENGINE_CACHE_DIR"] = tempfile.mkdtemp()
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
