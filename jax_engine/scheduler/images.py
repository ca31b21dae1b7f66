"""A prompt's images, as the vision tower takes them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


@dataclass(frozen=True, kw_only=True)
class ImageFormat:
    """What the host must know of a model's images."""

    processor: str  # The start of the name of transformers' class.
    patch_size: int
    merge: int  # A token stands for a square of this many patches a side.
    most_tokens: int  # Of one image or tile.
    token_id: int
    edge_ids: tuple[int, ...] = ()  # Of the tokens before and after an image, if it adds them.
    is_two_way: bool = False  # An image's tokens see each other, so one step must have them all.
    has_mrope: bool = False


@dataclass(frozen=True, eq=False, kw_only=True)
class Image:
    """An image or one of its tiles: the tower's input for one run of placeholder tokens."""

    digest: bytes
    patches: np.ndarray  # [patches, features] uint8, with each token's patches together
    coordinates: np.ndarray  # [patches, 2]: each one's row and column
    normalization: np.ndarray  # [2, 3]: the factor and the offset of each colour
    rows: int  # Of tokens.
    columns: int

    @property
    def num_tokens(self) -> int:
        return self.rows * self.columns


class ImageSpan(NamedTuple):
    """The positions of an image's tokens in a prompt."""

    start: int
    end: int
    image: Image


def rope_shift(spans: tuple[ImageSpan, ...], position: int) -> int:
    """With M-RoPE an image takes only as many positions as its longer side has tokens."""
    earlier = (each.image for each in spans if each.end <= position)
    return sum(max(image.rows, image.columns) - image.num_tokens for image in earlier)
