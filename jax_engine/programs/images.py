"""The vision tower's program, and the forward pass of a step that has images' tokens.

A step of text alone runs neither, so it costs what it would without a tower.
"""

import itertools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct

from jax_engine.models_flax.context import BuildContext, ImageInputs
from jax_engine.models_flax.decoder import Decoder
from jax_engine.models_flax.params.sharding import DATA_AXIS
from jax_engine.models_flax.spec import VisionSpec
from jax_engine.platforms.platform import Platform
from jax_engine.programs.base import Dispatcher, Program, ProgramKey, State
from jax_engine.programs.batch import Batch, model_inputs
from jax_engine.programs.forward import Forward, pass_bytes
from jax_engine.scheduler.images import ImageFormat, rope_shift
from jax_engine.scheduler.sequence import SchedulerOutput

_NO_ROW = -1


@dataclass(frozen=True, kw_only=True)
class EncodeImage(Program):
    """Encodes an image for each replica, into the encoder cache. Buckets count tokens."""

    name, input_axes = "encode_image", (DATA_AXIS,)
    spec: VisionSpec
    cache_rows: int

    def weights(self, model: Decoder) -> Any:
        return model.tower

    def state(self) -> dict[str, ShapeDtypeStruct]:
        width = (1 + len(self.spec.deepstack)) * self.spec.output_size
        return {"encoder_cache": ShapeDtypeStruct((self.cache_rows, width), jnp.float32)}

    def inputs(self, size: int) -> tuple[ShapeDtypeStruct, ...]:
        patches = size * self.spec.format.merge**2
        return (
            ShapeDtypeStruct((patches, self.spec.patch_features), jnp.uint8),
            ShapeDtypeStruct((patches, 2), jnp.int32),
            ShapeDtypeStruct((2, 3), jnp.float32),
            ShapeDtypeStruct((size,), jnp.int32),
        )

    def pack(self, size: int, *inputs: tuple[np.ndarray, ...] | None) -> tuple[np.ndarray, ...]:
        """Takes each replica's arrays, or None."""
        arrays = [np.zeros((len(inputs), *each.shape), each.dtype) for each in self.inputs(size)]
        arrays[-1][:] = self.cache_rows
        for replica, given in enumerate(inputs):
            for array, own in zip(arrays, given or (), strict=False):
                array[replica, : len(own)] = own
        return tuple(array.reshape(-1, *array.shape[2:]) for array in arrays)

    def temporary_bytes(self, model: Decoder, context: BuildContext, platform: Platform) -> float:
        spec, tokens, levels = self.spec, self.buckets[-1], 1 + len(self.spec.deepstack)
        patches = tokens * spec.format.merge**2
        # The pixels, the pages, each level's input, and each level's output.
        others = patches * (spec.patch_features + (2 + 2 * levels) * spec.hidden_size)
        others += 2 * tokens * levels * spec.output_size
        return pass_bytes(model.tower, context, platform, patches, 1) + 4 * others

    def __call__(
        self, size: int, tower: Any, state: State, batch: object, *inputs: jax.Array
    ) -> tuple[State, None]:
        *image, rows = inputs
        count = (rows < self.cache_rows).sum() * self.spec.format.merge**2
        embeddings = tower(*image, count).reshape(size, -1)
        return {"encoder_cache": state["encoder_cache"].at[rows].set(embeddings, mode="drop")}, None


@dataclass(frozen=True, kw_only=True)
class ImageForward(Forward):
    """Its input has five rows: the encoder cache's row, the image's end, and M-RoPE's positions."""

    name, input_axes = "image_forward", (DATA_AXIS,)
    format: ImageFormat

    def inputs(self, size: int) -> tuple[ShapeDtypeStruct]:
        return (ShapeDtypeStruct((5, size), jnp.int32),)

    def temporary_bytes(self, model: Decoder, context: BuildContext, platform: Platform) -> float:
        levels = 1 + len(model.tower.spec.deepstack)
        gathered = 4 * self.buckets[-1] * levels * self.hidden_size
        return super().temporary_bytes(model, context, platform) + gathered

    def __call__(
        self, tokens: int, model: Decoder, state: State, batch: Batch[jax.Array], *given: jax.Array
    ) -> tuple[State, jax.Array]:
        [table], inputs = given, model_inputs(batch, tokens)
        embeddings = state["encoder_cache"][table[0]].reshape(tokens, -1, self.hidden_size)
        inputs = inputs._replace(images=ImageInputs(table[0] != _NO_ROW, embeddings))
        if self.format.is_two_way:
            inputs = inputs._replace(metadata=inputs.metadata._replace(ends=table[1]))
        if self.format.has_mrope:
            inputs = inputs._replace(rope_positions=table[2:])
        return self._run(model, state, batch, inputs)


@dataclass(frozen=True)
class ImagePrograms:
    """The two, and the host's work for them."""

    encode: EncodeImage
    forward: ImageForward

    def prepare(
        self, runner: Dispatcher, output: SchedulerOutput, words: np.ndarray, tokens: int
    ) -> tuple[ProgramKey, tuple[np.ndarray]]:
        """Runs the tower. Returns the forward pass's key and its inputs."""
        queues = [
            [
                (image.patches, image.coordinates, image.normalization, own.rows[image.digest])
                for image in own.missing
            ]
            if (own := part.images)
            else []
            for part in output.by_replica
        ]
        for images in itertools.zip_longest(*queues):
            size = max(len(image[-1]) for image in images if image)
            runner.run(self.encode.key(size), *images, batch=words)
        key = self.forward.key(tokens)
        return key, (np.concatenate([_token_table(part, key.size) for part in output.by_replica]),)


def _token_table(output: SchedulerOutput, size: int) -> np.ndarray:  # [5, size]
    table, first = np.zeros((5, size), np.int32), 0
    table[0] = _NO_ROW
    for chunk in output.chunks:
        positions, spans = np.array(chunk.positions), chunk.seq.images
        own, first = table[:, first : first + len(positions)], first + len(positions)
        own[2:] = positions + rope_shift(spans, chunk.start)
        for start, end, image in (x for x in spans if x.start < chunk.end and chunk.start < x.end):
            assert output.images is not None
            inside, after = (start <= positions) & (positions < end), positions >= end
            numbers = positions[inside] - start
            own[0, inside], own[1, inside] = output.images.rows[image.digest][numbers], end
            corner = start + rope_shift(spans, start)
            own[2:, inside] = corner + np.array([0 * numbers, *np.divmod(numbers, image.columns)])
            own[2:, after] = positions[after] + rope_shift(spans, end)
    return table
