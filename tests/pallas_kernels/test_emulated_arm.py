"""Cross-compiles the CPU kernels for Arm, and runs the matmuls under QEMU: `scripts/test arm`."""

import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest

from jax_engine.pallas_kernels.cpu import library
from jax_engine.pallas_kernels.matmul.cpu import CpuMatmul
from jax_engine.pallas_kernels.matmul.quantization import TABLES
from tests.support.matmul_cases import (
    DTYPES,
    LAYOUTS,
    assert_product,
    coded_operands,
    name_of,
    operands,
)

pytestmark = pytest.mark.arm

SOURCE = Path(library.__file__).parent / "src"
# As kernels.h numbers them.
CODES = ["", "int2", "int4", "int8", "fp8", "table"]
ZEROS, SCALES = ["none", "point", "offset"], ["float32", "e8m0", "e4m3"]


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    built = tmp_path_factory.mktemp("arm") / "matmul"
    sources = [*SOURCE.glob("*.cc"), Path(__file__).with_name("arm_matmul.cc")]
    flags = ["-std=c++20", "-O3", "-static", "-pthread", "-isystem", jax.ffi.include_dir()]
    subprocess.run(
        ["aarch64-linux-gnu-g++", *flags, "-I", SOURCE, *sources, "-o", built], check=True
    )
    return built


@pytest.mark.parametrize("layout", [None, *LAYOUTS], ids=name_of)
def test_products_match_the_reference(program, layout):
    takes_bytes = layout and (layout.codes.startswith("int") or layout.has_factors)
    for name in ["float32", "bfloat16"] + ["neon_dot"] * bool(takes_bytes):
        kernel = CpuMatmul(dtype=DTYPES[name != "float32"], quantization=layout, instruction_set="")
        x, matrices, stack = (coded_operands if layout else operands)(kernel, 11, 270, 602)
        depth, coding = 602, [0, 0, 0, 0]
        if layout:
            depth, codes = layout.depth(602), "table" if layout.codes in TABLES else layout.codes
            size = depth // layout.num_groups(602)
            coding = (
                CODES.index(codes),
                ZEROS.index(layout.zeros),
                size,
                SCALES.index(layout.scales),
            )
        table = np.float32(TABLES.get(layout and layout.codes, [0] * 16))
        outputs = []
        for rows in (11, 1):
            arrays = table, np.pad(x[:rows], [(0, 0), (0, depth - 602)]), stack[0]
            sizes = rows, depth, len(stack[0]) * library.PANEL, stack[0].size, *coding
            command = ["qemu-aarch64", "-cpu", "neoverse-n1", program, name, *map(str, sizes)]
            data = subprocess.check_output(command, input=b"".join(a.tobytes() for a in arrays))
            outputs.append(np.frombuffer(data, np.float32).reshape(rows, -1)[:, :270])
        assert_product(kernel, outputs[0], x, matrices[0])
        np.testing.assert_array_equal(outputs[1], outputs[0][:1])
