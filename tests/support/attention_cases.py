"""The one table of cases that every attention kernel must pass.

A case runs whole sequences through a kernel, step by step, over a pool that starts as NaN. Pages
are shuffled, every padding entry holds NaN or a wild index, and pages before the window hold NaN.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jax_engine.pallas_kernels.attention import reference
from jax_engine.pallas_kernels.attention.interface import NO_WINDOW, AttentionMetadata, ScoreBias

LAYERS, LAYER = 2, 1
WILD_INDEX = 1_000_003


@dataclass(frozen=True)
class Case:
    steps: tuple  # For each step, the new tokens of each sequence; 0 sits the step out.
    kv_heads: int = 2
    group: int = 3
    head_dim: int = 64
    page_size: int = 16
    dtype: str = "float32"
    window: int = NO_WINDOW
    soft_cap: float | None = None
    query_scale: float = 1.0
    codes: str | None = None
    causal: bool = True
    borrows: bool = False  # Whether the output comes from a second call, which stores nothing.
    latent_dim: int | None = None
    sinks: bool = False
    reach: int = 0  # Of a bias by distance.

    @property
    def bias(self):
        rng, heads = np.random.default_rng(2), self.kv_heads * self.group
        sinks, by_distance = rng.normal(1, 2, heads), rng.normal(0, 1, (heads, 2 * self.reach + 1))
        return ScoreBias(
            np.float32(sinks) if self.sinks else None,
            np.float32(by_distance) if self.reach else None,
        )

    def kernel_arguments(self):
        return {
            "dtype": jnp.dtype(self.dtype),
            "page_size": self.page_size,
            "head_dim": self.head_dim,
            "scale": self.head_dim**-0.5,
            "soft_cap": self.soft_cap,
            "codes": self.codes,
            "causal": self.causal,
            "two_sided_window": not self.causal and self.window < NO_WINDOW,
            "latent_dim": self.latent_dim,
        }


MIXED = ((37, 1, 16, 0), (1, 1, 1, 19), (5, 0, 15, 1))
CASES = {
    "one token": Case(((1,), (1,))),
    "prefill and decode in one step": Case(MIXED),
    "bfloat16": Case(MIXED, dtype="bfloat16"),
    "page edges": Case(((15, 16, 17, 31, 32, 33), (1,) * 6, (1,) * 6), kv_heads=1),
    "odd bfloat16 tails": Case(((15, 16, 17), (1, 1, 1), (1, 2, 3)), dtype="bfloat16"),
    "many decodes": Case((tuple(range(1, 12)), (1,) * 11), kv_heads=1, group=2),
    "several blocks": Case(
        ((300, 3), (220, 1), (70, 2), (1, 1)), kv_heads=1, group=1, page_size=64
    ),
    "no grouping": Case(MIXED, kv_heads=3, group=1),
    "one kv head": Case(MIXED, kv_heads=1, group=8),
    "group of 7": Case(MIXED, kv_heads=1, group=7, dtype="bfloat16"),
    "window": Case(((50, 9), (1, 30), (1, 1)), window=21),
    "window of one": Case(MIXED, window=1),
    "window over blocks": Case(
        ((530,), (70,), (1,)), kv_heads=1, group=2, page_size=64, window=70, dtype="bfloat16"
    ),
    "soft cap": Case(MIXED, soft_cap=2.0),
    "wide soft cap": Case(MIXED, soft_cap=50.0, window=20, query_scale=4),
    "peaked scores": Case(MIXED, query_scale=32),
    "head size 8": Case(MIXED, head_dim=8),
    "head size 80": Case(MIXED, head_dim=80, dtype="bfloat16"),
    "head size 128": Case(MIXED, head_dim=128, group=4, page_size=32),
    "head size 256": Case(MIXED, head_dim=256, group=2, dtype="bfloat16"),
    "head size 512": Case(MIXED, head_dim=512, kv_heads=1, group=2),
    "large pages": Case(((260, 5), (1, 1)), kv_heads=1, page_size=256, dtype="bfloat16"),
    "borrowed keys": Case(MIXED, borrows=True, window=20),
    "both ways": Case(((37, 1, 16, 290, 5),), causal=False, group=1, head_dim=32),
    "both ways in bfloat16": Case(((3, 70, 17),), causal=False, group=1, dtype="bfloat16"),
    "a window on both sides": Case(
        ((37, 1, 290, 5),), causal=False, window=9, kv_heads=1, group=2, dtype="bfloat16"
    ),
    "bias by distance": Case(((37, 1, 70),), causal=False, group=1, reach=20),
    "sinks": Case(((290, 1, 16), (1, 1, 3)), sinks=True, window=280, dtype="bfloat16"),
    "sinks, unpaired heads": Case(MIXED, sinks=True, kv_heads=1, soft_cap=2.0),
    "latent": Case(MIXED, kv_heads=1, head_dim=40, latent_dim=24),
    "latent, 576 wide": Case(
        ((70, 1), (1, 3)), kv_heads=1, group=4, head_dim=576, latent_dim=512, dtype="bfloat16"
    ),
    "latent in int8": Case(
        ((270, 2), (1, 1)), kv_heads=1, group=1, latent_dim=48, codes="int8", page_size=128
    ),
    "fp8": Case(MIXED, codes="fp8", page_size=32, head_dim=80),
    "fp8 in bfloat16": Case(
        ((130, 3), (2, 1), (1, 1)), codes="fp8", page_size=32, dtype="bfloat16"
    ),
    "int8": Case(MIXED, codes="int8", page_size=128, soft_cap=5.0, window=21),
    "int8 in bfloat16, over blocks": Case(
        ((530, 2), (20, 1), (1, 3)),
        codes="int8",
        page_size=128,
        head_dim=128,
        group=1,
        dtype="bfloat16",
    ),
}


def make_sequences(case):
    """Queries, keys and values for each sequence, exactly representable in the case's dtype."""
    rng = np.random.default_rng(0)

    def draw(length, heads):
        values = rng.standard_normal((length, heads, case.head_dim))
        return values.astype(jnp.dtype(case.dtype)).astype(np.float32)

    def draw_stored(length):
        values = draw(length, case.kv_heads)
        if case.codes == "int8":  # The scale is a power of two, and differs from head to head.
            codes = np.round(127 * values / abs(values).max(axis=-1, keepdims=True))
            return (codes * 2.0 ** rng.integers(-8, -5, (length, case.kv_heads, 1))).astype("f4")
        return values.astype(jnp.float8_e4m3fn).astype("f4") if case.codes else values

    def sequence(length):
        queries = draw(length, case.kv_heads * case.group) * case.query_scale
        keys = draw_stored(length)
        return (
            queries,
            keys,
            keys[..., : case.latent_dim] if case.latent_dim else draw_stored(length),
        )

    return [sequence(length) for length in np.sum(case.steps, axis=0)]


def abstract_inputs(kernel, case):
    tokens, seqs = max(map(sum, case.steps)), len(case.steps[0])

    def array(*shape, dtype=jnp.int32):
        return jax.ShapeDtypeStruct(shape, dtype)

    heads = (case.kv_heads * case.group, case.kv_heads, case.kv_heads)
    queries, *new = [array(tokens, count, case.head_dim, dtype=jnp.float32) for count in heads]
    kv_cache = tuple(
        array(2, 16, case.kv_heads, *page.shape, dtype=page.dtype) for page in kernel.page_formats()
    )
    metadata = AttentionMetadata(
        array(), array(seqs + 1), array(seqs), array(seqs, 8), array(tokens), array(tokens)
    )
    new = None if case.borrows else tuple(new[: kernel.num_stored])
    bias = jax.tree.map(lambda each: array(*each.shape, dtype=each.dtype), case.bias)
    return queries, new, kv_cache, array(), metadata, array(), bias


def poisoned(shape, dtype):
    """All bits set is a NaN in every float format, however the words are packed."""
    return np.full((*shape[:-1], shape[-1] * dtype.itemsize), 0xFF, np.uint8).view(dtype)


def run(kernel, case, sequences):
    """Returns each sequence's outputs."""
    num_seqs = len(sequences)
    pages_per_seq = max(len(keys) for _, keys, _ in sequences) // case.page_size + 2
    pages = np.random.default_rng(1).permutation(num_seqs * pages_per_seq).reshape(num_seqs, -1)
    empty_cache = [
        poisoned((LAYERS, pages.size, case.kv_heads, *page.shape), page.dtype)
        for page in kernel.page_formats()
    ]
    kv_cache = tuple(map(jnp.array, empty_cache))
    capacity = max(map(sum, case.steps)) + 3
    step = jax.jit(kernel)

    outputs = [[] for _ in sequences]
    done = np.zeros(num_seqs, int)
    for counts in case.steps:
        active = np.flatnonzero(counts)
        spans = [np.arange(done[seq], done[seq] + counts[seq]) for seq in active]
        queries, *new = [
            _pad([sequences[seq][part][span] for seq, span in zip(active, spans, strict=True)],
                 capacity, np.nan)
            for part in range(1 + kernel.num_stored)
        ]  # fmt: skip
        metadata = _metadata(spans, pages[active], case, capacity, num_seqs + 1)
        rest = np.int32(LAYER), metadata, np.int32(case.window), case.bias
        out, kv_cache = step(queries, tuple(new), kv_cache, *rest)
        if case.borrows:
            out, kv_cache = step(queries, None, kv_cache, *rest)
        *pieces, padding = np.split(np.asarray(out), np.cumsum([len(span) for span in spans]))
        np.testing.assert_array_equal(padding, 0)
        for seq, piece in zip(active, pieces, strict=True):
            outputs[seq].append(piece)
        done += counts
    for array, empty in zip(kv_cache, empty_cache, strict=True):
        np.testing.assert_array_equal(np.asarray(array)[0].astype("f4"), empty[0].astype("f4"))
    return [np.concatenate(pieces) for pieces in outputs]


def check(kernel, case):
    sequences = make_sequences(case)
    options = {"scale": kernel.scale, "window": case.window, "soft_cap": case.soft_cap}
    options |= {"causal": case.causal, **case.bias._asdict()}
    for (queries, keys, values), out in zip(sequences, run(kernel, case, sequences), strict=True):
        expected = reference.attention(queries, keys, values, **options)
        if case.dtype == "float32":
            # A score's rounding error, which grows with the score, is a weight's relative error.
            relative_error = 32 * np.finfo(np.float32).eps * case.query_scale
        else:
            # The weights and the output are each rounded once, to 8 significant bits.
            relative_error = 2 * 2.0**-8
        bound = relative_error * reference.attention(queries, keys, abs(values) + 0.1, **options)
        assert np.isfinite(out).all()
        assert (abs(out - expected) / bound).max() <= 1


def _pad(pieces, size, fill):
    array = np.concatenate(pieces)
    padding = np.full((size - len(array), *array.shape[1:]), fill, array.dtype)
    return np.concatenate([array, padding])


def _metadata(spans, pages, case, max_tokens, max_seqs):
    counts = [len(span) for span in spans]
    kv_lens = np.array([span[-1] + 1 for span in spans])
    starts = np.arange(pages.shape[1]) * case.page_size
    is_needed = starts < kv_lens[:, None]
    # A sliding layer has freed these, and another sequence may have filled them with anything.
    first_seen = np.array([span[0] - case.window + 1 for span in spans])
    pages = np.where(starts + case.page_size <= first_seen[:, None], pages[:, -1:], pages)
    arrays = AttentionMetadata(
        num_seqs=len(spans),
        query_starts=_pad([np.cumsum([0, *counts])], max_seqs + 1, WILD_INDEX),
        kv_lens=_pad([kv_lens], max_seqs, WILD_INDEX),
        page_table=_pad([np.where(is_needed, pages, WILD_INDEX)], max_seqs, WILD_INDEX),
        # Padding tokens point at a real slot, which a careless write would then overwrite.
        token_seqs=_pad([np.repeat(np.arange(len(spans)), counts)], max_tokens, 0),
        positions=_pad(spans, max_tokens, 0),
    )
    return jax.tree.map(np.int32, arrays)
