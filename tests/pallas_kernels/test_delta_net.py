import functools

import jax
import numpy as np
import pytest

from jax_engine.pallas_kernels.attention.interface import AttentionMetadata
from jax_engine.pallas_kernels.cpu import library
from jax_engine.pallas_kernels.delta_net.cpu import CpuDeltaNet
from jax_engine.pallas_kernels.delta_net.interface import DeltaInputs, StatePages
from jax_engine.pallas_kernels.delta_net.xla import XlaDeltaNet
from tests.support import delta_net_cases
from tests.support.delta_net_cases import CASES

KERNELS = {
    "xla": XlaDeltaNet,
    **{
        f"cpu-{name}": functools.partial(CpuDeltaNet, instruction_set=name)
        for name in library.instruction_sets()
    },
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("kernel", KERNELS)
def test_matches_the_reference(kernel, case):
    delta_net_cases.check(KERNELS[kernel], CASES[case])


@pytest.mark.parametrize("name", KERNELS)
def test_a_poisoned_sequence_harms_no_other(name):
    case = delta_net_cases.Case(((5, 18, 3, 4, 1), (1, 1, 1, 1, 1)))
    kernel = KERNELS[name](**case.sizes)
    conv, sequences = delta_net_cases.make_inputs(kernel, case)
    clean = list(delta_net_cases.run(kernel, case, conv, sequences))
    sequences[1][0][2], sequences[3][1][2] = np.inf, np.nan
    results = list(delta_net_cases.run(kernel, case, conv, sequences))
    for (seq, _, out), (*_, expected) in zip(results, clean, strict=True):
        if seq not in (1, 3):
            np.testing.assert_array_equal(out, expected)
    assert not np.isfinite([results[1][2][2], results[3][2][2]]).any()


@pytest.mark.parametrize(("source", "target", "end"), [(4, 0, 1), (0, 4, 1), (0, 0, 2), (0, 0, 0)])
def test_the_cpu_kernel_refuses_a_layout_outside_the_pool(source, target, end):
    kernel, ones = CpuDeltaNet(instruction_set="baseline"), np.ones((1, 1, 1), np.float32)
    inputs = DeltaInputs(ones.repeat(3, 2), np.ones((2, 1, 3), np.float32), ones, ones)
    cache = tuple(np.zeros((1, 4, 1, *a.shape), a.dtype) for a in kernel.page_formats())
    pages = StatePages(np.int32([source]), np.int32([target]))
    metadata = AttentionMetadata(*map(np.int32, (1, [0, end], [1], [[0]], [0], [0])), pages)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="outside the tokens"):
        jax.block_until_ready(kernel(inputs, cache, np.int32(0), metadata))
