"""Puts a prompt's images in place of its placeholders."""

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from jax_engine.errors import InvalidInputError, PromptTooLongError
from jax_engine.inputs.image_processors import ImageProcessor
from jax_engine.inputs.media import load_image
from jax_engine.options import EngineOptions
from jax_engine.scheduler.images import Image, ImageFormat, ImageSpan
from jax_engine.utils import checks

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def images_in(multi_modal_data: object) -> list[Any]:
    data = {} if multi_modal_data is None else checks.mapping("multi_modal_data", multi_modal_data)
    if others := data.keys() - {"image"}:
        raise InvalidInputError(
            f"multi_modal_data's {others.pop()!r} is not supported: only 'image' is"
        )
    given = data.get("image")
    return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]


class ImageReader:
    """Loads, checks and processes images, on the caller's thread."""

    def __init__(
        self,
        format: ImageFormat,
        settings: Mapping[str, Any],
        options: EngineOptions,
        step_tokens: int,
    ) -> None:
        self.format, self._options, self._step_tokens = format, options, step_tokens
        make = functools.partial(
            ImageProcessor, format, settings, options.mm_processor_kwargs or {}
        )
        self._processor = functools.cache(make)  # Importing it would slow a start for text.
        if options.asks_for_images:
            self._processor()

    def expand(
        self,
        prompt: str | list[int],
        given: list[Any],
        tokenizer: "PreTrainedTokenizerBase",
        tokenize: Callable[[str], list[int]],
        most_tokens: int,
    ) -> tuple[list[int], tuple[ImageSpan, ...]]:
        """Token ids may have a placeholder for each image, or all of its tokens already."""
        if len(given) > (most := self._options.max_images):
            raise InvalidInputError(
                f"there are {len(given)} images, and limit_mm_per_prompt allows {most}"
            )
        own_ids = [self.format.token_id, *self.format.edge_ids]
        names: list[Any] = [tokenizer.convert_ids_to_tokens(each) for each in own_ids]
        if None in names:
            raise InvalidInputError(f"the tokenizer lacks some of the tokens for images, {own_ids}")
        token, *edges = names
        place = 1 if self.format.processor == "Gemma3" else 0  # Which of those is the placeholder.
        if isinstance(prompt, str):
            _check_count(prompt.count(names[place]), len(given), names[place])
        texts, images = self._process(given, token, edges, most_tokens)
        if isinstance(prompt, str):
            pairs = zip(prompt.split(names[place]), [*texts, ""], strict=True)
            ids = tokenize("".join(part for pair in pairs for part in pair))
        elif prompt.count(own_ids[0]) == sum(image.num_tokens for image in images):
            return prompt, self._find(prompt, images)
        else:
            _check_count(prompt.count(own_ids[place]), len(given), names[place])
            pieces = (tokenizer.encode(text, add_special_tokens=False) for text in texts)
            ids = [
                x for each in prompt for x in (next(pieces) if each == own_ids[place] else [each])
            ]
        _check_count(ids.count(own_ids[0]), len(images), token)
        counts = (image.num_tokens for image in images)
        ids = [x for each in ids for x in [each] * (next(counts) if each == own_ids[0] else 1)]
        return ids, self._find(ids, images)

    def _process(
        self, given: list[Any], token: str, edges: list[str], most_tokens: int
    ) -> tuple[list[str], list[Image]]:
        texts, images = [], list[Image]()
        for index, each in enumerate(given):
            try:
                text, own = self._processor()(load_image(each, self._options), token, edges)
                self._check_size(max(image.num_tokens for image in own))
            except InvalidInputError as error:
                raise InvalidInputError(f"image {index}: {error}") from error.__cause__
            texts.append(text)
            images += own
            if (count := sum(image.num_tokens for image in images)) >= most_tokens:
                raise PromptTooLongError(
                    f"the images have at least {count} tokens, and max_model_len is {most_tokens}"
                )
        return texts, images

    def _check_size(self, count: int) -> None:
        if count > (most := self.format.most_tokens):
            raise InvalidInputError(f"it has {count} tokens, and the processor's limit is {most}")
        if self.format.is_two_way and count > self._step_tokens:
            raise InvalidInputError(
                f"its {count} tokens need one step: max_num_batched_tokens is {self._step_tokens}"
            )

    def _find(self, ids: list[int], images: list[Image]) -> tuple[ImageSpan, ...]:
        spans, token, end = [], self.format.token_id, 0
        for index, image in enumerate(images):
            start = ids.index(token, end)
            if ids[start : (end := start + image.num_tokens)] != [token] * image.num_tokens:
                raise InvalidInputError(
                    f"image {index} needs {image.num_tokens} placeholders in a row"
                )
            spans.append(ImageSpan(start, end, image))
        return tuple(spans)


def _check_count(placeholders: int, images: int, text: str) -> None:
    if placeholders != images:
        raise InvalidInputError(
            f"the prompt has {placeholders} of the placeholder {text} for {images} images"
        )
