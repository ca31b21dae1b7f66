"""Which images' embeddings are on the device, and in which rows."""

from collections import OrderedDict
from typing import NamedTuple

import numpy as np

from jax_engine.scheduler.images import Image, ImageSpan


class StepImages(NamedTuple):
    """The images that a step's chunks have tokens of."""

    rows: dict[bytes, np.ndarray]  # By digest: where in the cache each of its tokens is.
    missing: list[Image]  # The tower must compute these first.


class EncoderCache:
    """Keeps the most recently used. Steps run in order, so only the latest one's must stay."""

    def __init__(self, num_rows: int, *, is_two_way: bool) -> None:
        self._num_rows, self._is_two_way = num_rows, is_two_way
        self.reset()

    def reset(self) -> None:
        self._free = np.arange(self._num_rows, dtype=np.int32)
        self._cached = OrderedDict[bytes, np.ndarray]()
        self._step = StepImages({}, [])

    def chunk_end(self, spans: tuple[ImageSpan, ...], start: int, end: int) -> int:
        """How far a chunk can go, which may be nowhere. Its images are then held for the step."""
        for span in (each for each in spans if each.start < end and start < each.end):
            if (self._is_two_way and end < span.end) or not self._hold(span.image):
                return max(start, span.start)
        return end

    def take_step(self) -> StepImages | None:
        if not (step := self._step).rows:
            return None
        self._step = StepImages({}, [])
        return step

    def _hold(self, image: Image) -> bool:
        count, held = image.num_tokens, self._step.rows
        if image.digest not in self._cached:
            if count + sum(map(len, held.values())) > self._num_rows:
                return False
            while len(self._free) < count:
                self._free = np.concatenate([self._free, self._cached.popitem(last=False)[1]])
            self._cached[image.digest], self._free = self._free[:count].copy(), self._free[count:]
            self._step.missing.append(image)
        self._cached.move_to_end(image.digest)
        held[image.digest] = self._cached[image.digest]
        return True
