"""Tries an accelerator's kernels on a small case at start-up, against the NumPy references.

A driver or a chip that we never saw should cost speed, and not correctness.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jax_engine.config.engine_config import EngineConfig
from jax_engine.console import notice
from jax_engine.errors import JaxEngineError, first_line
from jax_engine.models_flax.layers.attention import PagedAttention
from jax_engine.models_flax.params.specs import MatrixSpec
from jax_engine.options import EngineOptions
from jax_engine.pallas_kernels.attention import reference as plain_attention
from jax_engine.pallas_kernels.attention.interface import (
    NO_WINDOW,
    AttentionKernel,
    AttentionMetadata,
    ScoreBias,
)
from jax_engine.pallas_kernels.matmul import reference as plain_matmul
from jax_engine.pallas_kernels.matmul.interface import MatmulKernel
from jax_engine.pallas_kernels.numerics import ceil_div
from jax_engine.pallas_kernels.settings import own_settings

CHECKED_KERNELS = ("tpu", "cuda")


def find_faults(config: EngineConfig, device: jax.Device) -> dict[str, str]:
    """What went wrong, by the option that chooses the kernel."""
    checks = dict[str, list[Callable[[], None]]]()
    if config.context.attention.name.split()[0] in CHECKED_KERNELS:
        models = filter(None, (config.model, config.model.drafter, config.model.tower))
        mixers = (stack.layer.attention for model in models for stack in model.stacks)
        cases = {
            (m.kernel, m.heads, m.kv_heads, getattr(m, "sinks", None) is not None)
            for m in mixers
            if isinstance(m, PagedAttention)
        }
        checks["attention_backend"] = [functools.partial(check_attention, *case) for case in cases]
    if config.context.matmul.name.split()[0] in CHECKED_KERNELS:
        params = jax.tree.leaves(config.model)
        kernels = {each.kernel for each in params if isinstance(each, MatrixSpec)}
        checks["matmul_backend"] = [functools.partial(check_matmul, each) for each in kernels]
    faults = {}
    with jax.default_device(device), own_settings():
        for option, own in checks.items():
            try:
                for check in own:
                    check()
            except Exception as error:  # A compiler or a driver can raise anything.
                faults[option] = first_line(error)
    return faults


def without_faulty_kernels(options: EngineOptions, faults: dict[str, str]) -> EngineOptions:
    for option, fault in faults.items():
        if (asked := getattr(options, option)) != "auto":
            raise JaxEngineError(f"{option}={asked!r} failed its check on this device: {fault}")
        notice(f"using {option}='xla', because the tuned kernel failed its check: {fault}")
    return dataclasses.replace(options, **dict.fromkeys(faults, "xla"))  # type: ignore[arg-type]


def check_attention(
    kernel: AttentionKernel, heads: int, kv_heads: int, has_sinks: bool = False
) -> None:
    """A prompt in two chunks, and then its decode beside a new prompt, in a pool of NaN."""
    # The prompt crosses a page's edge, and is long enough for a GPU to split it.
    rng, chunk = np.random.default_rng(0), max(kernel.page_size, 256) // 2 + 2
    length = 2 * chunk + 1
    queries = rng.standard_normal((2, length, heads, kernel.head_dim)).astype(kernel.dtype)
    # Every kind of page holds these exactly.
    keys, values = rng.integers(-1, 2, (2, 2, length, kv_heads, kernel.head_dim))
    stored = [keys, values]
    if kernel.latent_dim:
        stored, values = stored[:1], keys[..., : kernel.latent_dim]
    bias = ScoreBias(jnp.linspace(2, 6, heads) if has_sinks else None)
    window = np.int32(chunk // 2 if kernel.two_sided_window else NO_WINDOW)
    page_table = rng.permutation(2 * ceil_div(length, kernel.page_size)).reshape(2, -1)
    kv_cache = tuple(
        np.full(2 * page_table.size * kv_heads * page.size * page.dtype.itemsize, 0xFF, np.uint8)
        .view(page.dtype)
        .reshape(2, page_table.size, kv_heads, *page.shape)
        for page in kernel.page_formats()
    )
    step = jax.jit(kernel)
    attend = functools.partial(
        plain_attention.attention,
        scale=kernel.scale,
        window=int(window),
        sinks=jax.tree.map(np.asarray, bias.sinks),
        soft_cap=kernel.soft_cap,
        causal=kernel.causal,
    )
    for spans in (
        [range(chunk)],
        [range(chunk, length - 1)],
        [range(length - 1, length), range(5)],
    ):
        layout = _layout(spans, page_table, chunk)
        own, *new = (
            each[layout.token_seqs, layout.positions].astype(np.float32)
            for each in (queries, *stored)
        )
        out, kv_cache = step(own, tuple(new), kv_cache, np.int32(1), layout, window, bias)
        expected = np.concatenate(
            [
                attend(*(each[seq, : span.stop] for each in (queries, keys, values)))[span]
                for seq, span in enumerate(spans)
            ]
        )
        _compare(np.asarray(out)[: len(expected)], expected, kernel.dtype)


def _layout(spans: list[range], page_table: np.ndarray, tokens: int) -> AttentionMetadata:
    """`spans` has the new positions of each sequence."""
    counts, seqs = [len(span) for span in spans], len(page_table)
    arrays = (
        len(spans),
        np.resize(np.cumsum([0, *counts]), seqs + 1),
        np.resize([span.stop for span in spans], seqs),
        page_table,
        np.resize(np.repeat(np.arange(len(spans)), counts), tokens),
        np.resize(np.concatenate(spans), tokens),
    )
    return AttentionMetadata(*map(np.int32, arrays))  # type: ignore[arg-type]


def check_matmul(kernel: MatmulKernel) -> None:
    """One matrix, and two if the kernel takes experts, at sizes that fill no tile."""
    rng, layout, (outputs, inputs) = np.random.default_rng(0), kernel.quantization, (200, 1100)
    x = (rng.standard_normal((16, inputs)) * inputs**-0.5).astype(kernel.dtype).astype(np.float32)
    matrices, packed = [], []
    for _ in range(3):
        if layout is None:
            matrices.append(rng.standard_normal((outputs, inputs)).astype(kernel.dtype))
            packed.append(kernel.pack(matrices[-1]))
            continue
        codes = rng.integers(0, 2**layout.bits, (outputs, inputs), np.uint8)
        codes &= 0xBF if layout.codes == "fp8" else 0xFF  # Below 2, and never NaN.
        shape = outputs, layout.num_groups(inputs)
        scales = 2.0 ** -rng.integers(0, 3, shape) / 2 ** (layout.bits * ("int" in layout.codes))
        coded = layout.coded(
            codes, scales, None if layout.zeros == "none" else rng.integers(0, 2, shape)
        )
        matrices.append(plain_matmul.weights_of(layout, coded))
        packed.append(kernel.pack(coded))
    multiply = jax.jit(kernel.matmul, static_argnums=4)
    for counts in [[13], [5, 9]] if kernel == kernel.for_experts() else [[13]]:
        out = multiply(x, np.stack(packed), np.int32(1), np.array(counts, np.int32), outputs)
        runs = np.split(x, np.cumsum(counts))[:-1]
        expected = np.concatenate(list(map(plain_matmul.matmul, runs, matrices[1:])))
        _compare(np.asarray(out)[: len(expected)], expected, kernel.dtype)


def _compare(out: np.ndarray, expected: np.ndarray, dtype: np.dtype) -> None:
    """The values are of order 1. The bound is loose for rounding, and tight for a real fault."""
    error, bound = abs(out - expected).max(), 1e-4 if dtype == jnp.float32 else 3e-2
    if not error <= bound:
        raise ArithmeticError(f"it is off by {error:.2g}, and {bound:g} is allowed")
