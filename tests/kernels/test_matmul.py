import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_engine.pallas_kernels.cpu import library
from jax_engine.pallas_kernels.matmul import reference
from jax_engine.pallas_kernels.matmul.cpu import CpuMatmul
from jax_engine.pallas_kernels.matmul.xla import SlicedXlaMatmul, XlaMatmul

CPU_KERNELS = {
    f"cpu-{name}": functools.partial(CpuMatmul, instruction_set=name)
    for name in library.instruction_sets()
}
KERNELS = {
    "xla": XlaMatmul,
    "xla-sliced": functools.partial(SlicedXlaMatmul, piece_elements=1),
    **CPU_KERNELS,
}
DTYPES = [jnp.dtype("float32"), jnp.dtype("bfloat16")]


def operands(kernel, rows, outputs, inputs):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows, inputs)).astype(kernel.dtype).astype(np.float32)
    matrices = rng.standard_normal((3, outputs, inputs)).astype(kernel.dtype)
    return x, matrices, np.stack([kernel.pack(matrix) for matrix in matrices])


def multiply(kernel, x, stack, outputs, live_rows):
    product = jax.jit(kernel.matmul, static_argnums=4)
    return np.asarray(product(x, stack, np.int32(1), np.int32(live_rows), outputs))


@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (1, 64, 64), (3, 33, 7), (13, 100, 129), (70, 1100, 30), (131, 40, 2600)]
)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", KERNELS)
def test_matches_the_reference(name, dtype, shape):
    kernel = KERNELS[name](dtype)
    rows, outputs, inputs = shape
    x, matrices, stack = operands(kernel, *shape)
    packed = kernel.packed_format(outputs, inputs)
    assert (stack.shape[1:], stack.dtype) == (packed.shape, packed.dtype)

    with_padding = np.concatenate([x, np.full((2, inputs), np.nan, np.float32)])
    out = multiply(kernel, with_padding, stack, outputs, rows)[:rows]
    # The operands are exact, so only the float32 sums round.
    bound = 4 * np.finfo(np.float32).eps * reference.matmul(abs(x), abs(matrices[1]))
    assert (abs(out - reference.matmul(x, matrices[1])) <= bound).all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", CPU_KERNELS)
def test_a_cpu_row_is_bit_identical_in_every_batch(name, dtype):
    kernel = KERNELS[name](dtype)
    x, _, stack = operands(kernel, 20, 70, 90)
    whole = multiply(kernel, x, stack, 70, 20)
    for rows in range(20):
        out = multiply(kernel, x, stack, 70, rows)
        np.testing.assert_array_equal(out[:rows], whole[:rows])
        np.testing.assert_array_equal(out[rows:], 0)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", KERNELS)
def test_rows_come_back_out_of_the_packed_weight(name, dtype):
    kernel = KERNELS[name](dtype)
    _, matrices, stack = operands(kernel, 1, 37, 9)
    ids = np.array([0, 36, 16, 15, 16])
    rows = kernel.take_rows(jnp.asarray(stack[:1]), ids, 9)
    np.testing.assert_array_equal(rows, matrices[0, ids].astype(np.float32))


@pytest.mark.parametrize(("limit", "most"), [("100000 100000", 1), ("max 100000", None)])
def test_threads_follow_the_container_quota(tmp_path, limit, most):
    (tmp_path / "cpu.max").write_text(limit)
    unlimited = library.usable_cores(tmp_path / "absent")
    assert library.usable_cores(tmp_path / "cpu.max") == (most or unlimited)
