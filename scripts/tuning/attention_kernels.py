"""Our attention kernel and its peers at the same shapes, each with the block sizes to try."""

import functools
import importlib.util
import logging
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_engine.pallas_kernels.attention.interface import NO_WINDOW, AttentionMetadata
from jax_engine.pallas_kernels.attention.tpu import TpuAttention
from jax_engine.pallas_kernels.attention.tpu_blocks import Tuning
from jax_engine.pallas_kernels.tpu_generations import GENERATIONS

CONTEXT, DECODES, PAGE = 2048, 64, 128
HEADS, KV_HEADS = 32, 8
GROUP, PAGES = HEADS // KV_HEADS, CONTEXT // PAGE
MODELS = {"Llama 3.1 8B": 128, "Llama 3.2 1B": 64}  # Their head sizes. The rest is the same.
VMEM_LIMIT = 100 * 2**20


class Candidate(NamedTuple):
    blocks: Any
    function: Callable[..., Any]
    arguments: tuple[Any, ...]  # Shapes and dtypes.
    kernel: str  # How its name begins, in the dump.
    heads: int  # KV heads in a block.
    tokens: int
    keys: int
    skips_future: bool = True
    shorter_loops: int = 0  # Of the same kernel, for another phase.
    tail: tuple[int, int] | None = (
        None  # Ours has a second loop: its keys, and where it takes over.
    )

    def turns(self, phase: str) -> tuple[int, int]:
        """Of the inner loop and of the tail's, in the whole workload."""
        ends = [CONTEXT] * DECODES
        if phase == "prefill":
            tiles = range(self.tokens, CONTEXT + self.tokens, self.tokens)
            ends = [min(end, CONTEXT) if self.skips_future else CONTEXT for end in tiles]
        small, limit = self.tail or (self.keys, 0)
        if self.tail and phase == "prefill":  # Large blocks stop short of the diagonal.
            limit = self.keys + self.tokens - 2
        large = [len(range(0, end - limit, self.keys)) for end in ends]
        rest = [len(range(n * self.keys, end, small)) for n, end in zip(large, ends, strict=True)]
        return KV_HEADS // self.heads * sum(large), KV_HEADS // self.heads * sum(rest)


def bf16(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16)


def int32(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def tokens_in(phase: str) -> int:
    return DECODES if phase == "decode" else CONTEXT


def our_inputs(kernel: Any, phase: str, make: Callable[..., Any]) -> tuple[Any, ...]:
    """The workload, for any of our kernels. `make` takes a shape and a dtype."""
    tokens, seqs = tokens_in(phase), DECODES if phase == "decode" else 1
    queries, *new = (
        make((tokens, n, kernel.head_dim), "float32") for n in (HEADS, *[KV_HEADS] * 2)
    )
    pages = DECODES * PAGES
    pool = tuple(make((1, pages, KV_HEADS, *p.shape), p.dtype) for p in kernel.page_formats())
    each = tokens // seqs
    layout = AttentionMetadata(
        seqs,
        np.minimum(np.arange(DECODES + 1) * each, tokens),
        np.full(DECODES, CONTEXT),
        np.random.default_rng(0).permutation(pages).reshape(DECODES, PAGES),
        np.arange(tokens) // each,
        CONTEXT - each + np.arange(tokens) % each,
    )
    return (
        queries,
        tuple(new),
        pool,
        np.int32(0),
        jax.tree.map(np.int32, layout),
        np.int32(NO_WINDOW),
    )


def our_kernel(chip: str, head_dim: int, tuning: Tuning | None, **more: Any) -> TpuAttention:
    shape = {"dtype": jnp.dtype("bfloat16"), "page_size": PAGE, "head_dim": head_dim}
    generation = GENERATIONS[chip]
    return TpuAttention(**shape, scale=head_dim**-0.5, generation=generation, tuning=tuning, **more)


def ours(chip: str, head_dim: int, phase: str, tuning: Tuning | None = None) -> Iterator[Candidate]:
    kernel = our_kernel(chip, head_dim, tuning)
    chooser = kernel.blocks_for(KV_HEADS, GROUP)
    blocks = chooser.for_decode() if phase == "decode" else chooser.for_prefill(CONTEXT)
    heads = blocks.heads * (1 + kernel.pairs_heads(KV_HEADS))
    yield Candidate(
        f"{heads} heads, {blocks.tokens} tokens, {blocks.pages * PAGE} keys",
        kernel,
        our_inputs(kernel, phase, jax.ShapeDtypeStruct),
        f"ragged_paged_attention_{phase}",
        *(heads, blocks.tokens, blocks.pages * PAGE),
        tail=(blocks.tail_pages * PAGE, blocks.tail_limit(PAGE))
        if blocks.tail_pages < blocks.pages
        else None,
    )


def _sizes(phase: str) -> list[tuple[int, int]]:
    """Tokens and keys in a block. Larger ones spill, and take many minutes to compile."""
    return (
        [(1, 512), (1, 2048)]
        if phase == "decode"
        else [(32, 512), (64, 256), (128, 256), (128, 512)]
    )


def bundled(chip: str, head_dim: int, phase: str) -> Iterator[Candidate]:
    """JAX's own. It needs heads of 128, so smaller ones are padded, and it stores no keys."""
    from jax.experimental.pallas.ops.tpu import ragged_paged_attention as peer  # noqa: TID251

    arguments = bf16(tokens_in(phase), HEADS, 128), bf16(DECODES * PAGES, PAGE, 2 * KV_HEADS, 128)
    arguments += int32(DECODES), int32(DECODES, PAGES), int32(DECODES + 1), int32(1)
    for tokens, keys in _sizes(phase):
        function = functools.partial(
            peer.ragged_paged_attention,
            sm_scale=head_dim**-0.5,
            num_kv_pages_per_block=keys // PAGE,
            num_queries_per_block=tokens,
            vmem_limit_bytes=VMEM_LIMIT,
        )
        blocks = f"{tokens} tokens, {keys} keys"
        yield Candidate(blocks, function, arguments, "ragged_paged", KV_HEADS, tokens, keys, False)


def tpu_inference(chip: str, head_dim: int, phase: str) -> Iterator[Candidate]:
    """Its third version, if `pip install --no-deps tpu-inference` has been run."""
    if "tpu_inference" not in sys.modules:
        if (found := importlib.util.find_spec("tpu_inference")) is None:
            return
        # The package's own start-up imports vLLM, and asks a cloud metadata server.
        package = sys.modules["tpu_inference"] = types.ModuleType("tpu_inference")
        package.__path__ = list(found.submodule_search_locations or ())
        logger = sys.modules["tpu_inference.logger"] = types.ModuleType("logger")
        logger.init_logger = logging.getLogger
        sys.modules["tpu_inference.utils"] = types.ModuleType("utils")
        sys.modules["tpu_inference.utils"].get_device_name = lambda *_: "TPU"
    suffix = "_hd64" if head_dim == 64 else ""
    peer = importlib.import_module(
        f"tpu_inference.kernels.ragged_paged_attention.v3.kernel{suffix}"
    )
    count = tokens_in(phase)
    cache = peer.get_kv_cache_shape(DECODES * PAGES, PAGE, KV_HEADS, head_dim, jnp.bfloat16)
    arguments = *(bf16(count, n, head_dim) for n in (HEADS, KV_HEADS, KV_HEADS)), bf16(*cache)
    arguments += int32(DECODES), int32(DECODES * PAGES), int32(DECODES + 1), int32(3)
    for tokens, keys in _sizes(phase):
        own, least = (tokens, keys, tokens, keys), (1, PAGE, 1, PAGE)
        sizes = {"num_kv_pages_per_block": keys // PAGE, "num_queries_per_block": tokens}
        if not suffix:
            pair = (own, least) if phase == "decode" else (least, own)
            sizes = dict(zip(("d_block_sizes", "m_block_sizes"), pair, strict=True))
        function = functools.partial(
            getattr(peer, f"ragged_paged_attention{suffix}"),
            sm_scale=head_dim**-0.5,
            vmem_limit_bytes=VMEM_LIMIT,
            **sizes,
        )
        blocks = f"{tokens} tokens, {keys} keys"
        shorter = int(bool(suffix) and phase == "prefill")
        yield Candidate(blocks, function, arguments, "RPA", KV_HEADS, tokens, keys, True, shorter)


KERNELS = {"jax-engine": ours, "JAX": bundled, "tpu-inference": tpu_inference}
