"""The cases that every Gated DeltaNet kernel must pass, over a pool that starts as NaN."""

from dataclasses import dataclass

import jax
import numpy as np

from jax_engine.pallas_kernels.attention.interface import AttentionMetadata
from jax_engine.pallas_kernels.delta_net import reference
from jax_engine.pallas_kernels.delta_net.interface import DeltaInputs, StatePages
from tests.support.attention_cases import LAYER, LAYERS, MIXED, WILD_INDEX, poisoned

HEADS = 2


@dataclass(frozen=True)
class Case:
    steps: tuple  # For each step, the new tokens of each sequence; 0 sits the step out.
    key_dim: int = 12
    value_dim: int = 20
    group: int = 2
    conv_width: int = 4
    drafts: int = 0  # Tokens after each chunk, which the next step computes again.
    saves_every: int = 0  # Then each step goes on from a state that the one before it saved.
    repeats_keys: bool = False

    @property
    def sizes(self):
        names = ("key_dim", "value_dim", "group", "conv_width")
        return {name: getattr(self, name) for name in names}


CASES = {
    "one token": Case(((1,), (1,), (1,))),
    "prefill and decode in one step": Case(MIXED),
    "many decodes": Case(((1, 2, 3) * 13, (1,) * 39), conv_width=2, group=1),
    "several chunks": Case(((150, 3, 70), (1, 64, 65)), key_dim=128, value_dim=128, group=3),
    "saved states and drafts": Case(((70, 1, 9), (2, 1, 20), (1, 1, 1)), drafts=3, saves_every=8),
    "one key throughout": Case(((130,),), repeats_keys=True),
}


def make_inputs(kernel, case):
    """The convolution's weights, and each sequence's other inputs."""
    rng = np.random.default_rng(0)

    def sequence(length):
        mixed = rng.standard_normal((length, HEADS, kernel.channels))
        # From no decay at all to one that forgets everything.
        log_decay = -np.exp(rng.normal(-3, 3, (length, HEADS, case.group)))
        beta = rng.random(log_decay.shape)
        if case.repeats_keys:
            mixed[..., : 2 * case.key_dim], log_decay[:], beta[:] = 1, -1e-3, 0.999
        return [each.astype(np.float32) for each in (mixed, log_decay, beta)]

    conv = rng.normal(0.2, 0.5, (case.conv_width, HEADS, kernel.channels)).astype(np.float32)
    return conv, [sequence(length + case.drafts) for length in np.sum(case.steps, axis=0)]


def run(kernel, case, conv, sequences):
    """Yields a sequence's number, some of its positions, and their outputs."""

    @jax.jit
    def step(inputs, cache, metadata, pages):
        metadata = metadata._replace(schedule=kernel.prepare(metadata, pages))
        return kernel(inputs, cache, np.int32(LAYER), metadata)

    count = len(sequences)
    capacity = max(map(sum, case.steps)) + count * case.drafts + (count > 1)
    formats = kernel.page_formats()
    cache = tuple(poisoned((LAYERS, count + 20, HEADS, *a.shape), a.dtype) for a in formats)
    done, sources, spare = np.zeros(count, int), np.full(count, -1), iter(range(count, count + 20))

    def padded(pieces, fill, size=capacity):
        array = np.concatenate(pieces)
        return np.concatenate([array, np.full((size - len(array), *array.shape[1:]), fill)])

    for counts in case.steps:
        active = np.flatnonzero(counts)
        spans = [np.arange(done[seq], done[seq] + counts[seq] + case.drafts) for seq in active]
        lengths, targets = [len(span) for span in spans], []
        owners = np.repeat(np.arange(len(active)), lengths)
        read = padded([sources[active][owners]], sources[active[0]])
        for seq, span in zip(active, spans, strict=True):
            targets.append(np.full(len(span), -1))
            targets[-1][counts[seq] - 1], done[seq], sources[seq] = (
                seq,
                done[seq] + counts[seq],
                seq,
            )
            for index in range(counts[seq]) if case.saves_every else ():
                if (span[index] + 1) % case.saves_every == 0:
                    targets[-1][index] = sources[seq] = next(spare)
                    done[seq] = span[index] + 1
        mixed, *gates = (
            np.float32(
                padded([sequences[s][i][x] for s, x in zip(active, spans, strict=True)], np.nan)
            )
            for i in range(3)
        )
        starts = padded([np.cumsum([0, *lengths])], WILD_INDEX, count + 1)
        arrays = len(active), starts, np.zeros(count), 0, padded([owners], 0), np.zeros(capacity)
        metadata = AttentionMetadata(*map(np.int32, arrays))
        pages = StatePages(np.int32(read), np.int32(padded(targets, -1)))
        out, cache = step(DeltaInputs(mixed, conv, *gates), cache, metadata, pages)
        yield from zip(active, spans, np.split(np.asarray(out), np.cumsum(lengths)), strict=False)
    assert all(np.isnan(array[0]).all() for array in cache)


def check(make_kernel, case):
    kernel = make_kernel(**case.sizes)
    conv, sequences = make_inputs(kernel, case)
    expected = [reference.delta_net(x, conv, *gates, case.key_dim) for x, *gates in sequences]
    for seq, span, out in run(kernel, case, conv, sequences):
        np.testing.assert_allclose(out, expected[seq][span], atol=3e-6, rtol=0)
