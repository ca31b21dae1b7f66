import jax
import numpy as np
import pytest

from jax_engine.pallas_kernels.cpu import library
from jax_engine.pallas_kernels.cutoff.cpu import CpuCutoff
from jax_engine.pallas_kernels.cutoff.xla import XlaCutoff, xla_cutoff
from tests.support import cutoff_cases

KERNELS = {
    "xla": xla_cutoff,
    "xla-accelerator": XlaCutoff(),
    **{f"cpu-{name}": CpuCutoff(name) for name in library.instruction_sets()},
}


@pytest.mark.parametrize("case", cutoff_cases.CASES)
@pytest.mark.parametrize("name", KERNELS)
def test_keeps_what_sorting_keeps(name, case):
    cutoff_cases.check(KERNELS[name], case)


@pytest.mark.parametrize("name", KERNELS)
def test_a_row_that_is_not_finite_harms_no_other(name):
    logits = np.tile(np.linspace(0, 5, 101, dtype=np.float32), (5, 1))
    logits[1], logits[2], logits[3, 7], logits[4, 7] = np.nan, -np.inf, np.inf, np.nan
    settings = (np.full(5, value, dtype) for value, dtype in [(0, "f4"), (3, "i4"), (0.99, "f4")])
    assert jax.jit(KERNELS[name])(logits, *settings)[0] == logits[0, -3]
