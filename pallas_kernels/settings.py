"""Shields the engine's JAX code from the settings of the process that it shares."""

import contextlib
from collections.abc import Iterator

import jax
from jax.sharding import AbstractMesh, Mesh


@contextlib.contextmanager
def own_settings() -> Iterator[None]:
    """They hold for this thread, and only until the block ends."""
    with (
        jax.set_mesh(None),
        jax.enable_x64(False),  # The kernels index in 32 bits.
        jax.disable_jit(False),
        jax.debug_nans(False),  # Unused pages may hold anything.
        jax.debug_infs(False),
        jax.transfer_guard("allow"),
        jax.default_matmul_precision(None),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        yield


@contextlib.contextmanager
def lowering_for(mesh: Mesh | AbstractMesh) -> Iterator[None]:
    """Pallas learns a TPU's generation from the mesh, and a GPU's from the default device."""
    with contextlib.ExitStack() as settings:
        settings.enter_context(jax.sharding.use_abstract_mesh(mesh.abstract_mesh))
        if isinstance(mesh, Mesh) and mesh.devices.flat[0].platform == "gpu":
            own = (each for each in mesh.devices.flat if each.process_index == jax.process_index())
            settings.enter_context(jax.default_device(next(own)))
        yield
