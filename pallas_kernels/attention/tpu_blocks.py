"""Chooses the TPU kernel's block shapes: the tuned sizes, cut down to what fits on the chip."""

import functools
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from jax_engine.pallas_kernels.numerics import ceil_div, round_up
from jax_engine.pallas_kernels.tpu_generations import LANES, TpuGeneration

TABLE = Path(__file__).with_name("tpu_blocks.json")  # scripts/tuning/tune.py writes it.
ROW_MULTIPLE = 16  # A bfloat16 tile has 16 rows.
_MOST_PAGES = 16  # Each is unrolled.
_MOST_HEADS = 8
_DECODE_TAIL_KEYS = 2048  # Over all the heads of a block.
_PREFILL_TAIL_KEYS = 256


class Tuning(NamedTuple):
    """The block sizes that measured fastest on a generation."""

    decode_keys: int = 2048  # In a block, for each of its KV heads.
    prefill_keys: int = 512
    prefill_rows: int = 512  # Tokens times the query heads of one KV head.


@dataclass(frozen=True)
class BlockShape:
    """The KV heads, tokens and pages that one grid step takes."""

    heads: int
    tokens: int
    group: int  # Rows for each token.
    pages: int
    tail_pages: int  # In the blocks that end a sequence.

    def tail_limit(self, page_size: int) -> int:
        """In a decode, up to this many keys, small blocks cost less than one large one."""
        return max(self.pages * page_size * 3 // 4, self.tail_pages * page_size)

    @property
    def rows(self) -> int:
        return self.tokens * self.group


def table_key(generation: TpuGeneration, head_dim: int) -> str:
    return f"{generation.name}, heads {'up to' if head_dim <= LANES // 2 else 'above'} 64"


@functools.cache
def tuning_for(generation: TpuGeneration, head_dim: int) -> Tuning:
    entry = json.loads(TABLE.read_text()).get(table_key(generation, head_dim))
    return Tuning(**entry["blocks"]) if entry else Tuning()


@dataclass(frozen=True, kw_only=True)
class BlockChooser:
    """Fits a `Tuning` to a layer's shape and the chip's VMEM."""

    tuning: Tuning
    generation: TpuGeneration
    kv_heads: int
    group: int
    page_size: int
    width: int  # The lanes of a query.
    key_bytes: int  # Of a key and its value, in a page.

    def for_decode(self) -> BlockShape:
        """Few rows meet many keys, so the heads of a block hide each other's latency."""
        room = self._most_keys(rows=self.group)
        most = min(_MOST_HEADS, room // self.page_size, self.kv_heads // self.generation.cores)
        heads = max(n for n in range(1, max(most, 1) + 1) if self.kv_heads % n == 0)
        pages = self._pages(min(self.tuning.decode_keys, room // heads), _DECODE_TAIL_KEYS // heads)
        return BlockShape(heads, 1, round_up(self.group, ROW_MULTIPLE), *pages)

    def for_prefill(self, num_tokens: int) -> BlockShape:
        # Two buffers each of queries and outputs, and the float32 softmax state.
        row_bytes = 4 * (5 * self.width + 2 * LANES)
        rows = min(self.tuning.prefill_rows, self.generation.block_bytes // 2 // row_bytes)
        multiple = ROW_MULTIPLE
        if multiple * self.group * row_bytes > self.generation.block_bytes:  # Latent attention.
            multiple = max(2, ROW_MULTIPLE // math.gcd(ROW_MULTIPLE, self.group))
        tokens = round_up(min(num_tokens, ceil_div(rows, self.group)), multiple)
        keys = min(self.tuning.prefill_keys, self._most_keys(tokens * self.group))
        return BlockShape(1, tokens, self.group, *self._pages(keys, _PREFILL_TAIL_KEYS))

    def _pages(self, keys: int, tail_keys: int) -> tuple[int, int]:
        pages = max(1, min(keys // self.page_size, _MOST_PAGES))
        return pages, max(1, min(tail_keys // self.page_size, pages))

    def _most_keys(self, rows: int) -> int:
        """Two buffers, two arrays of scores, and some spills."""
        each = 2 * self.key_bytes + self.width + 8 * round_up(rows, ROW_MULTIPLE)
        return 1 << max(0, (self.generation.block_bytes // each).bit_length() - 1)
