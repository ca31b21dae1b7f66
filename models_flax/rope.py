"""Rotary position embeddings."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_engine.errors import ModelError
from jax_engine.models_flax.batch_fields import BatchField
from jax_engine.models_flax.config import Config
from jax_engine.scheduler.sequence import Chunk


class Rotation(NamedTuple):
    """RoPE at a step's positions."""

    cos: jax.Array  # [tokens, 1, pairs]
    sin: jax.Array  # [tokens, 1, pairs]

    def apply(self, x: jax.Array) -> jax.Array:
        """Rotates the first features of `x` [tokens, heads, head_dim], `pairs` apart."""
        pairs = self.cos.shape[-1]
        first, second, rest = jnp.split(x, [pairs, 2 * pairs], axis=-1)
        rotated = [first * self.cos - second * self.sin, second * self.cos + first * self.sin]
        return jnp.concatenate([*rotated, rest] if rest.size else rotated, axis=-1)


@dataclass(frozen=True)
class IsLong(BatchField):
    """Whether a sequence takes LongRoPE's long frequencies."""

    name, per = "is_long", "sequence"
    switch: int

    def fill(self, chunk: Chunk) -> bool:
        return chunk.seq_len > self.switch


@dataclass(frozen=True)
class RopeSpec:
    """RoPE's frequencies, after any scaling."""

    frequencies: tuple[float, ...]  # Radians per position, for each pair of features.
    gain: float = 1
    reach: int = 0  # Positions that the scaling allows, if max_position_embeddings may be fewer.
    # LongRoPE: a sequence longer than `switch` takes other frequencies, at all its positions.
    switch: int | None = None
    long_frequencies: tuple[float, ...] = ()
    axes: tuple[int, ...] = ()  # Which of a token's positions turns each pair, if it has several.

    @property
    def batch_fields(self) -> tuple[BatchField, ...]:
        return () if self.switch is None else (IsLong(self.switch),)

    def at(self, positions: jax.Array, fields: Mapping[str, jax.Array]) -> Rotation:
        """`positions` is [tokens], or [axes, tokens]."""
        frequencies: Any = np.array(self.frequencies, np.float32).reshape(1, 1, -1)
        if self.long_frequencies:
            long = np.array(self.long_frequencies, np.float32).reshape(1, 1, -1)
            frequencies = jnp.where(fields[IsLong.name][:, None, None] > 0, long, frequencies)
        own = positions[:, None] if positions.ndim == 1 else positions[np.array(self.axes)].T
        angles = own.astype(jnp.float32)[:, None] * frequencies
        return Rotation(self.gain * jnp.cos(angles), self.gain * jnp.sin(angles))


def with_mrope(rope: RopeSpec, config: Config, default: list[int]) -> RopeSpec:
    """Qwen's pairs follow time, height and width in turn, until a section is used up."""
    sections = Config(rope_settings(config)).items("mrope_section", int) or default
    if len(sections) != len(default):
        raise ModelError("'mrope_section' in config.json must list 3 sizes")
    pairs = range(len(rope.frequencies))
    return replace(rope, axes=tuple(n % 3 if n // 3 < sections[n % 3] else 0 for n in pairs))


def rope_settings(config: Config) -> dict[str, Any]:
    """From `rope_parameters`, or from the older `rope_theta` and `rope_scaling`."""
    outer = ("rope_theta", "partial_rotary_factor")
    settings = {key: config.values.get(key) for key in outer}
    for key in ("rope_parameters", "rope_scaling"):
        section = dict(config.section(key))
        if kind := section.pop("type", None):
            section.setdefault("rope_type", kind)
        settings |= section
    # Phi-3 keeps this one outside, and then it is the one that counts.
    if original := config.values.get("original_max_position_embeddings"):
        settings["original_max_position_embeddings"] = original
    return settings


def read_rope(
    values: Mapping[str, Any], head_dim: int, max_positions: int, *, may_be_partial: bool = False
) -> RopeSpec:
    settings = Config({**values, "max_position_embeddings": max_positions})
    kind = settings.text("rope_type", "default")
    if kind not in _SCALINGS:
        raise ModelError(f"RoPE type {kind!r} is not supported; these are: {', '.join(_SCALINGS)}")
    fraction = 1 if kind == "proportional" else settings.number("partial_rotary_factor", 1)
    if fraction > 1 or (fraction < 1 and not may_be_partial):
        raise ModelError(f"partial_rotary_factor {fraction} is not supported for this architecture")
    width = int(head_dim * fraction)
    if width % 2:
        raise ModelError(f"RoPE needs an even head size, and config.json gives {width}")
    # In float32, as the models were trained: far positions magnify any difference.
    exponents = np.arange(0, width, 2, dtype=np.float32) / width
    periods = (settings.number("rope_theta", 10_000) ** exponents.astype(float)).astype(np.float32)
    return _SCALINGS[kind](1 / periods, settings)


def _floats(frequencies: np.ndarray) -> tuple[float, ...]:
    return tuple(frequencies.tolist())


def _blend(frequencies: np.ndarray, kept: np.ndarray, factor: float) -> tuple[float, ...]:
    return _floats(frequencies * kept + frequencies * (1 - kept) / factor)


def _extension(settings: Config) -> tuple[int, float]:
    """The context that the model was first trained on, and how many times longer it now is."""
    longest = settings.size("max_position_embeddings")
    original = settings.size("original_max_position_embeddings", longest)
    return original, settings.number("factor", longest / original)


def _linear(frequencies: np.ndarray, settings: Config) -> RopeSpec:
    return RopeSpec(_floats(frequencies / settings.number("factor")))


def _llama3(frequencies: np.ndarray, settings: Config) -> RopeSpec:
    """Slows the pairs that turn few times in the original context, and blends in between."""
    turns = settings.size("original_max_position_embeddings") * frequencies / (2 * np.pi)
    low, high = settings.number("low_freq_factor"), settings.number("high_freq_factor")
    kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else turns >= high
    return RopeSpec(_blend(frequencies, kept, settings.number("factor")))


def _yarn(frequencies: np.ndarray, settings: Config) -> RopeSpec:
    """As llama3, but the blend is linear in the pair's number, and attention is sharpened."""
    (original, factor), pairs = _extension(settings), len(frequencies)
    log_theta = math.log(settings.number("rope_theta", 10_000))
    low, high = (
        pairs * math.log(original / (2 * math.pi * turns)) / log_theta
        for turns in (settings.number("beta_fast", 32), settings.number("beta_slow", 1))
    )
    if settings.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    slowed = np.clip((np.arange(pairs, dtype=np.float32) - low) / (high - low or 1e-3), 0, 1)

    def sharpening(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    above, below = (settings.optional_number(key) for key in ("mscale", "mscale_all_dim"))
    gain = sharpening(above) / sharpening(below) if above and below else sharpening(1)
    gain = settings.number("attention_factor", gain)
    return RopeSpec(_blend(frequencies, 1 - slowed, factor), gain, reach=int(original * factor))


def _longrope(frequencies: np.ndarray, settings: Config) -> RopeSpec:
    original, factor = _extension(settings)
    short, long = (
        _floats(frequencies / np.array(settings.numbers(key, len(frequencies)), np.float32))
        for key in ("short_factor", "long_factor")
    )
    gain = math.sqrt(1 + math.log(max(factor, 1)) / math.log(original))
    gain = settings.number("attention_factor", gain)
    return RopeSpec(short, gain, switch=original, long_frequencies=long)


def _proportional(frequencies: np.ndarray, settings: Config) -> RopeSpec:
    """Only the fastest pairs turn."""
    turning = int(settings.number("partial_rotary_factor", 1) * len(frequencies))
    is_turning = np.arange(len(frequencies)) < turning
    return RopeSpec(_floats(frequencies * is_turning / settings.number("factor", 1)))


_SCALINGS: dict[str, Callable[[np.ndarray, Config], RopeSpec]] = {
    "default": lambda frequencies, _: RopeSpec(_floats(frequencies)),
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "proportional": _proportional,
}
