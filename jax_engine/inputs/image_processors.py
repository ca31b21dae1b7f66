"""Resizes and cuts an image with transformers' processors, and says which text stands for it.

The pixels stay 8-bit, which is a quarter of the memory, and the device normalizes them.
"""

import hashlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jax_engine.errors import InvalidInputError, first_line
from jax_engine.scheduler.images import Image, ImageFormat

_RAW = {"do_rescale": False, "do_normalize": False, "return_tensors": "np"}
# What transformers' Gemma3Processor adds.
_CROPS = {"min_crop_size": 256, "max_num_crops": 4, "min_ratio_to_activate": 1.2}
_WITH_CROPS = "Here is the original image {} and here are some crops to help you see better {}"
_FAKE = "<fake_token_around_image>"
Grid = np.ndarray  # [rows, columns, features]: an image's patches


class ImageProcessor:
    """One model's. `token` is the text of an image's tokens, and `edges` of those around them."""

    def __init__(
        self, format: ImageFormat, settings: Mapping[str, Any], changed: Mapping[str, Any]
    ) -> None:
        import transformers

        kind = getattr(transformers, f"{format.processor}ImageProcessorPil", None)
        if kind is None:
            raise InvalidInputError(
                f"images need a transformers that has {format.processor}ImageProcessorPil"
            )
        if unknown := changed.keys() - kind.valid_kwargs.__annotations__.keys():
            raise InvalidInputError(f"mm_processor_kwargs has no setting {min(unknown)!r}")
        defaults = {f"pan_and_scan_{key}": value for key, value in _CROPS.items()}
        given = {key: value for key, value in settings.items() if value is not None}
        self.format = format
        self._processor = own = kind(**(defaults if format.processor == "Gemma3" else {}) | given)
        factor = np.full(3, own.rescale_factor if own.do_rescale else 1.0)
        mean, std = (own.image_mean, own.image_std) if own.do_normalize else (0, 1)
        offset = np.zeros(3) - mean
        self._normalization = (np.array([factor, offset]) / std).astype(np.float32)

    def __call__(self, picture: Any, token: str, edges: list[str]) -> tuple[str, list[Image]]:
        """The text has one `token` for each of the images."""
        process: Callable[..., tuple[str, list[Grid]]] = {
            "Idefics3": self._smolvlm,
            "Gemma3": self._gemma3,
            "Gemma4": self._gemma4,
            "Qwen2VL": self._qwen,
        }[self.format.processor]
        try:
            text, grids = process(picture, token.join(edges) or token)
            return text, list(map(self._image, grids))
        except (ValueError, ZeroDivisionError) as error:
            raise InvalidInputError(f"the image processor failed: {first_line(error)}") from error

    def _smolvlm(self, picture: Any, token: str) -> tuple[str, list[Grid]]:
        out = self._processor([[picture]], return_row_col_info=True, **_RAW)
        rows, columns = (range(1, int(out[key][0][0]) + 1) for key in ("rows", "cols"))
        lines = ("".join(f"{_FAKE}<row_{r}_col_{c}>{token}" for c in columns) + "\n" for r in rows)
        text = "".join(lines) + "\n" * bool(rows) + f"{_FAKE}<global-img>{token}{_FAKE}"
        return text, list(map(self._grid, out["pixel_values"][0]))

    def _gemma3(self, picture: Any, token: str) -> tuple[str, list[Grid]]:
        grids = list(map(self._grid, self._processor([picture], **_RAW)["pixel_values"]))
        text = whole = f"\n\n{token}\n\n"
        if crops := " ".join([whole] * (len(grids) - 1)):
            text = _WITH_CROPS.format(whole, crops)
        return text, grids

    def _gemma4(self, picture: Any, token: str) -> tuple[str, list[Grid]]:
        out = self._processor([picture], **_RAW)
        columns, rows = out["image_position_ids"][0].max(axis=0) + 1
        return token, [out["pixel_values"][0, : rows * columns].reshape(rows, columns, -1)]

    def _qwen(self, picture: Any, token: str) -> tuple[str, list[Grid]]:
        out, merge = self._processor([picture], **_RAW), self.format.merge
        _, rows, columns = out["image_grid_thw"][0]
        by_token = out["pixel_values"].reshape(rows // merge, columns // merge, merge, merge, -1)
        return token, [by_token.swapaxes(1, 2).reshape(rows, columns, -1)]

    def _grid(self, pixels: np.ndarray) -> Grid:  # [3, height, width]
        size, (_, height, width) = self.format.patch_size, pixels.shape
        side = int(self.format.most_tokens**0.5) * self.format.merge
        if (height // size, width // size) != (side, side):
            raise ValueError(
                f"it gave {width} by {height} pixels, and the tower takes {side * size} a side"
            )
        patches = pixels[:, : side * size, : side * size].reshape(3, side, size, side, size)
        return patches.transpose(1, 3, 0, 2, 4).reshape(side, side, -1)

    def _image(self, grid: Grid) -> Image:
        merge = self.format.merge
        rows, columns = len(grid) // merge, grid.shape[1] // merge

        def by_token(array: np.ndarray) -> np.ndarray:
            squares = array.reshape(rows, merge, columns, merge, -1).swapaxes(1, 2)
            return np.ascontiguousarray(squares).reshape(-1, array.shape[-1])

        patches = by_token(grid.astype(np.uint8))
        digest = hashlib.sha256(b"%d:" % rows)
        digest.update(patches.data)
        return Image(
            digest=digest.digest(),
            patches=patches,
            coordinates=by_token(np.indices(grid.shape[:2], np.int32).transpose(1, 2, 0)),
            normalization=self._normalization,
            rows=rows,
            columns=columns,
        )
