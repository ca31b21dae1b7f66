import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from jax_engine.pallas_kernels.cpu import library
from jax_engine.pallas_kernels.matmul.cpu import CpuMatmul
from jax_engine.pallas_kernels.matmul.gpu import GpuMatmul
from jax_engine.pallas_kernels.matmul.interface import Epilogue
from jax_engine.pallas_kernels.matmul.quantization import (
    Quantization,
    pack_fields,
    unpack_fields,
)
from jax_engine.pallas_kernels.matmul.tpu import TpuMatmul
from jax_engine.pallas_kernels.matmul.xla import SlicedXlaMatmul, XlaMatmul
from tests.support import gpu_interpreter, matmul_cases
from tests.support.helpers import staged
from tests.support.matmul_cases import DTYPES, LAYOUTS, coded_operands, multiply, name_of, operands

pytestmark = pytest.mark.usefixtures("no_races")

CPU_KERNELS = {
    f"cpu-{name}": functools.partial(CpuMatmul, instruction_set=name)
    for name in library.instruction_sets()
}
KERNELS = {
    "xla": XlaMatmul,
    "xla-sliced": functools.partial(SlicedXlaMatmul, piece_elements=1),
    "tpu": functools.partial(TpuMatmul, interpret=True, is_for_experts=True),
    "cuda": functools.partial(gpu_interpreter.matmul, takes_dense=True),
    **CPU_KERNELS,
}


@pytest.mark.parametrize("shape", matmul_cases.SHAPES, ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", staged(KERNELS))
def test_matches_the_reference(name, dtype, shape):
    matmul_cases.check_dense(KERNELS[name](dtype=dtype), shape)


@pytest.mark.parametrize("layout", LAYOUTS, ids=name_of)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", staged(KERNELS))
def test_a_quantized_product_matches_the_reference(name, dtype, layout):
    matmul_cases.check_quantized(KERNELS[name](dtype=dtype, quantization=layout))


@pytest.mark.parametrize("layout", [None, LAYOUTS[1]], ids=name_of)
@pytest.mark.parametrize("name", staged(KERNELS))
def test_each_run_of_rows_meets_its_own_matrix(name, layout):
    kernel = KERNELS[name](dtype=DTYPES[0], quantization=layout)
    if isinstance(kernel, XlaMatmul):
        kernel = dataclasses.replace(kernel, tile_rows=4)
    matmul_cases.check_grouped(kernel)


@pytest.mark.parametrize("layout", [None, *LAYOUTS], ids=name_of)
@pytest.mark.parametrize("name", staged(["tpu", "cuda"]))
def test_the_fallback_takes_the_tuned_kernels_weights(name, layout):
    """It is also how a GPU multiplies many rows by a quantized matrix."""
    kernel = KERNELS[name](dtype=DTYPES[1], quantization=layout).portable()
    if layout is not None:
        matmul_cases.check_quantized(kernel)
    if layout in (None, LAYOUTS[1]):
        matmul_cases.check_grouped(kernel)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_fields_lie_lowest_bits_first(bits):
    codes = np.random.default_rng(0).integers(0, 2**bits, (1, 32), np.uint8)
    number = sum(int(code) << bits * index for index, code in enumerate(codes[0]))
    words = np.frombuffer(number.to_bytes(4 * bits, "little"), np.int32)[None]
    np.testing.assert_array_equal(unpack_fields(words, bits), codes)
    if bits != 3:
        assert pack_fields(codes, bits).tobytes() == words.tobytes()


@pytest.mark.parametrize("layout", [None, LAYOUTS[1], *LAYOUTS[6:8], LAYOUTS[-1]], ids=name_of)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", CPU_KERNELS)
def test_a_cpu_row_is_bit_identical_in_every_batch(name, dtype, layout):
    kernel = KERNELS[name](dtype=dtype, quantization=layout)
    x, _, stack = (operands if layout is None else coded_operands)(kernel, 20, 70, 290)
    whole = multiply(kernel, x, stack, 70, 20)
    for rows in range(20):
        out = multiply(kernel, x, stack, 70, rows)
        np.testing.assert_array_equal(out[:rows], whole[:rows])
        np.testing.assert_array_equal(out[rows:], 0)


@pytest.mark.parametrize("name", CPU_KERNELS)
def test_one_row_takes_every_fp8_code_exactly(name):
    """It has a quicker way for a line that holds no zero, subnormal or NaN."""
    kernel = KERNELS[name](dtype=DTYPES[1], quantization=Quantization("fp8"))
    codes = np.full((256, 32, 4), 0x38, np.uint8)
    codes[np.arange(256), np.arange(256) % 32, np.arange(256) // 3 % 4] = np.arange(256)
    codes, x = codes.reshape(-1, 4), np.ones((1, 4), np.float32)
    packed = kernel.pack(kernel.quantization.coded(codes, np.ones((len(codes), 1))))
    expected = codes.view(jnp.float8_e4m3fn).astype(np.float32).sum(axis=1)
    np.testing.assert_array_equal(
        multiply(kernel, x, np.stack([packed] * 2), len(codes), 1)[0], expected
    )


@pytest.mark.parametrize("layout", [*LAYOUTS[1:5], *LAYOUTS[-2:]], ids=name_of)
@pytest.mark.parametrize("name", CPU_KERNELS)
def test_extreme_activations_stay_in_their_own_rows(name, layout):
    kernel = KERNELS[name](dtype=DTYPES[1], quantization=layout)
    x, matrices, stack = coded_operands(kernel, 6, 40, 200)
    x[0, 7], x[1, 199], x[2], x[3], x[4] = np.nan, -np.inf, 0, x[3] * 2.0**-60, x[4] * 2.0**60
    x[5] = np.sign(matrices[1, 0])  # The largest products, which must not saturate.
    out = multiply(kernel, x, stack, 40, 6)
    assert not np.isfinite(out[:2]).any()
    matmul_cases.assert_product(kernel, out[2:], x[2:], matrices[1])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", KERNELS)
def test_rows_come_back_out_of_the_packed_weight(name, dtype):
    kernel = (KERNELS | {"tpu": TpuMatmul, "cuda": GpuMatmul})[name](dtype=dtype)
    _, matrices, stack = operands(kernel, 1, 37, 9)
    ids = np.array([0, 36, 16, 15, 16])
    rows = kernel.take_rows(jnp.asarray(stack[:1]), ids, 9)
    np.testing.assert_array_equal(rows, matrices[0, ids].astype(np.float32))


@pytest.mark.parametrize(("limit", "most"), [("100000 100000", 1), ("max 100000", None)])
def test_threads_follow_the_container_quota(tmp_path, limit, most):
    (tmp_path / "cpu.max").write_text(limit)
    unlimited = library.usable_cores(tmp_path / "absent")
    assert library.usable_cores(tmp_path / "cpu.max") == (most or unlimited)


GELUS = {
    "gelu": lambda x: x * special.ndtr(x),
    "gelu_new": lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
}


@pytest.mark.parametrize(("activation", "layout"), [("gelu", None), ("gelu_new", LAYOUTS[4])])
@pytest.mark.parametrize("name", ["xla", *CPU_KERNELS])
def test_a_fused_bias_and_activation(name, activation, layout):
    kernel = KERNELS[name](dtype=DTYPES[1], quantization=layout)
    x, _, stack = (coded_operands if layout else operands)(kernel, 70, 100, 30)
    x *= np.float32(2.0 ** np.linspace(-14, 4, 70))[:, None]
    bias = np.float32([[*np.linspace(-6, 6, 97), np.nan, np.inf, -np.inf]])

    def fused(x, stack, bias):
        return kernel.fused_matmul(
            x, stack, np.int32(1), np.int32([70]), Epilogue(bias, activation)
        )

    out = np.asarray(jax.jit(fused)(x, stack, bias))
    sums = np.float64(multiply(kernel, x, stack, 100, 70) + bias)[:, :97]
    error = abs(out[:, :97] - GELUS[activation](sums))
    assert (error <= 4 * np.finfo(np.float32).eps * abs(sums)).all()
    assert not np.isfinite(out[:, 97:]).any()
