import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_engine.pallas_kernels.attention import reference
from jax_engine.pallas_kernels.attention.cpu import CpuAttention
from jax_engine.pallas_kernels.attention.interface import NO_WINDOW, AttentionMetadata
from jax_engine.pallas_kernels.attention.tpu import TpuAttention
from jax_engine.pallas_kernels.attention.tpu_blocks import Tuning
from jax_engine.pallas_kernels.attention.xla import XlaAttention
from jax_engine.pallas_kernels.cpu import library
from tests.support import attention_cases, gpu_interpreter
from tests.support.attention_cases import CASES, Case
from tests.support.helpers import staged

CPU_KERNELS = {
    f"cpu-{name}": functools.partial(CpuAttention, instruction_set=name)
    for name in library.instruction_sets()
}
KERNELS = {
    "xla": XlaAttention,
    "tpu": functools.partial(TpuAttention, interpret=True),
    "cuda": gpu_interpreter.attention,
    **CPU_KERNELS,
}
OTHER_BLOCK_SHAPES = {
    "xla-small": functools.partial(XlaAttention, query_block=4, decode_block=3, kv_block=16),
    "xla-large": functools.partial(XlaAttention, query_block=256, decode_block=1, kv_block=512),
    "tpu-small": functools.partial(TpuAttention, interpret=True, tuning=Tuning(16, 16, 16)),
    "tpu-large": functools.partial(TpuAttention, interpret=True, tuning=Tuning(64, 32, 2048)),
}


pytestmark = pytest.mark.usefixtures("no_races")


def test_the_cpu_library_is_built():
    assert library.instruction_sets()[-1] == "baseline"


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("kernel", staged(KERNELS))
def test_matches_the_reference(kernel, case):
    attention_cases.check(KERNELS[kernel](**CASES[case].kernel_arguments()), CASES[case])


@pytest.mark.parametrize("case", ["bfloat16", "window", "head size 128", "fp8", "int8"])
@pytest.mark.parametrize("kernel", staged(["tpu", "cuda"]))
def test_the_fallback_takes_the_tuned_kernels_pages(kernel, case):
    tuned = KERNELS[kernel](**CASES[case].kernel_arguments())

    class Fallback(type(tuned)):
        def __call__(self, *arguments):
            return tuned.portable()(*arguments)

    attention_cases.check(Fallback(**tuned.settings), CASES[case])


@pytest.mark.parametrize("case", ["prefill and decode in one step", "window", "bfloat16"])
@pytest.mark.parametrize("kernel", staged(OTHER_BLOCK_SHAPES))
def test_block_shape_does_not_matter(kernel, case):
    attention_cases.check(OTHER_BLOCK_SHAPES[kernel](**CASES[case].kernel_arguments()), CASES[case])


@pytest.mark.parametrize("codes", ["fp8", "int8"])
@pytest.mark.parametrize("kernel", staged(KERNELS))
def test_an_8_bit_page_rounds_to_the_nearest_code(kernel, codes):
    # With a window of one, the output is the stored value.
    case = Case(((30,),), kv_heads=1, group=1, window=1, codes=codes, page_size=128)
    rng = np.random.default_rng(0)
    values = rng.standard_normal((30, 1, 64)) * 2.0 ** np.arange(-15, 15)[:, None, None]
    values = values.astype(np.float32)
    values[3] = 0
    if codes == "fp8":
        expected = np.clip(values, -448, 448).astype(jnp.float8_e4m3fn).astype(np.float32)
    else:
        step = np.maximum(abs(values).max(axis=-1, keepdims=True), 1e-30) / 127
        expected = np.round(values / step) * step
    attend, zeros = KERNELS[kernel](**case.kernel_arguments()), np.zeros_like(values)
    [out] = attention_cases.run(attend, case, [(zeros, zeros, values)])
    np.testing.assert_allclose(out, expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("poison", "codes"), [(np.nan, None), (np.inf, None), (np.inf, "fp8"), (np.nan, "int8")]
)
@pytest.mark.parametrize("kernel", staged(KERNELS))
def test_a_poisoned_sequence_harms_no_other(kernel, poison, codes):
    case = Case(((5, 18, 3), (1, 1, 1)), kv_heads=1, dtype="bfloat16", codes=codes)
    if (kernel, codes) == ("cuda", "int8"):
        case = dataclasses.replace(case, page_size=64)
    attend = KERNELS[kernel](**case.kernel_arguments())
    sequences = attention_cases.make_sequences(case)
    clean = attention_cases.run(attend, case, sequences)
    for array in sequences[1]:
        array[2] = poison
    before, poisoned, after = attention_cases.run(attend, case, sequences)
    np.testing.assert_array_equal(before, clean[0])
    np.testing.assert_array_equal(after, clean[2])
    assert not np.isfinite(poisoned[2:]).any()


@pytest.mark.parametrize("codes", [None, "int8"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("kernel", staged(CPU_KERNELS))
def test_cpu_results_are_bit_identical_however_a_prompt_is_chunked(kernel, dtype, codes):
    whole = Case(((300,),), dtype=dtype, codes=codes)
    chunked = dataclasses.replace(whole, steps=((7,), (1,), (250,), (1,), (41,)))
    attend = KERNELS[kernel](**whole.kernel_arguments())
    sequences = attention_cases.make_sequences(whole)
    np.testing.assert_array_equal(
        attention_cases.run(attend, whole, sequences),
        attention_cases.run(attend, chunked, sequences),
    )


@pytest.mark.parametrize("pages_per_seq", [8, 8192])
def test_the_portable_kernel_visits_only_the_blocks_that_exist(pages_per_seq):
    visits = []

    class Counting(XlaAttention):
        def _add_block(self, softmax, *rest):
            jax.debug.callback(lambda _: visits.append(1), softmax[0])
            return super()._add_block(softmax, *rest)

    kernel = Counting(**Case(()).kernel_arguments(), query_block=16, kv_block=16)
    tokens = jnp.zeros((512, 1, 64))
    pool = tuple(jnp.zeros((1, 1, 1, *page.shape), page.dtype) for page in kernel.page_formats())
    table, unused = np.zeros((2, pages_per_seq)), np.zeros(512)
    layout = AttentionMetadata(*map(np.int32, (2, [0, 1, 33], [40, 32], table, unused, unused)))
    jax.jit(kernel)(tokens, (tokens, tokens), pool, np.int32(0), layout, np.int32(NO_WINDOW))
    jax.effects_barrier()
    assert len(visits) == 3 + (1 + 2)  # A decode at 40 tokens, and a prompt's two tiles.


@pytest.mark.parametrize(("page", "kv_len"), [(4, 1), (-1, 1), (0, 17), (0, 0)])
def test_the_cpu_kernel_refuses_a_layout_outside_the_pool(page, kv_len):
    kernel = CpuAttention(**Case(()).kernel_arguments(), instruction_set="baseline")
    token = jnp.zeros((1, 1, 64))
    pool = tuple(jnp.zeros((1, 4, 1, *page.shape)) for page in kernel.page_formats())
    layout = AttentionMetadata(*map(np.int32, (1, [0, 1], [kv_len], [[page]], [0], [0])))
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="outside the tokens"):
        jax.block_until_ready(kernel(token, (token, token), pool, np.int32(0), layout, np.int32(9)))


@pytest.mark.parametrize("window", [5, 100])
def test_the_reference_matches_jax(window):
    [(queries, keys, values)] = attention_cases.make_sequences(Case(((23,),)))
    expected = jax.nn.dot_product_attention(
        queries, keys, values, scale=0.2, is_causal=True, local_window_size=(window - 1, 0)
    )
    out = reference.attention(queries, keys, values, scale=0.2, window=window, soft_cap=None)
    np.testing.assert_allclose(out, expected, atol=1e-5)
