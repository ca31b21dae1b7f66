"""Shields the engine's JAX code from the settings of the process that it shares."""

import contextlib
from collections.abc import Iterator

import jax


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
