"""Sizes a vision tower's programs and its encoder cache."""

from dataclasses import replace

from jax_engine.models_flax.spec import VisionSpec
from jax_engine.options import EngineOptions
from jax_engine.platforms.platform import Platform
from jax_engine.programs.forward import Forward
from jax_engine.programs.images import EncodeImage, ImageForward, ImagePrograms
from jax_engine.scheduler.scheduler import SchedulerConfig

_SMALLEST_BUCKET = 128  # Tokens.
_SPARE_ROWS = 4096  # For earlier images, beside the largest one.


def with_images(
    scheduler: SchedulerConfig, spec: VisionSpec, options: EngineOptions, length: int
) -> SchedulerConfig:
    most, tokens = min(spec.format.most_tokens, length), scheduler.max_num_batched_tokens
    if spec.format.is_two_way and options.max_num_batched_tokens is None:
        tokens = max(tokens, most + scheduler.max_num_seqs)
    return replace(
        scheduler,
        max_num_batched_tokens=tokens,
        encoder_cache_rows=most + min(_SPARE_ROWS, scheduler.max_num_seqs * length),
        has_two_way_images=spec.format.is_two_way,
    )


def image_programs(
    forward: Forward, spec: VisionSpec, scheduler: SchedulerConfig, platform: Platform, length: int
) -> ImagePrograms:
    buckets, step = [min(spec.format.most_tokens, length)], 4 if platform.is_cpu else 2
    while not spec.has_fixed_size and buckets[0] // step >= _SMALLEST_BUCKET:
        buckets.insert(0, buckets[0] // step)
    encode = EncodeImage(buckets=tuple(buckets), spec=spec, cache_rows=scheduler.encoder_cache_rows)
    fields = vars(replace(forward, buckets=forward.buckets[-2:]))  # An image is many tokens.
    return ImagePrograms(encode, ImageForward(**fields, format=spec.format))
