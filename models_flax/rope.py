"""Rotary position embeddings."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_engine.errors import ModelError
from jax_engine.models_flax.config import Config


class Rotation(NamedTuple):
    cos: jax.Array  # [tokens, 1, head_dim / 2]
    sin: jax.Array  # [tokens, 1, head_dim / 2]

    def apply(self, x: jax.Array) -> jax.Array:
        """Rotates `x` [tokens, heads, head_dim], pairing each feature with the one a half away."""
        first, second = jnp.split(x, 2, axis=-1)
        return jnp.concatenate(
            [first * self.cos - second * self.sin, second * self.cos + first * self.sin], axis=-1
        )


@dataclass(frozen=True)
class RopeSpec:
    frequencies: tuple[float, ...]  # Radians per position, for each pair of features.

    def at(self, positions: jax.Array) -> Rotation:
        """The rotation for `positions` [tokens]."""
        frequencies = np.array(self.frequencies, np.float32).reshape(1, 1, -1)
        angles = positions.astype(jnp.float32)[:, None, None] * frequencies
        return Rotation(jnp.cos(angles), jnp.sin(angles))


def read_rope(config: Config, head_dim: int) -> RopeSpec:
    """Reads `rope_parameters`, or the older `rope_theta` and `rope_scaling`."""
    outer = ("rope_theta", "partial_rotary_factor")
    settings = Config(
        {
            **{key: config.values.get(key) for key in outer},
            **config.section("rope_parameters"),
            **config.section("rope_scaling"),
        }
    )
    kind = settings.text("rope_type", settings.text("type", "default"))
    if kind not in _SCALINGS:
        raise ModelError(f"RoPE type {kind!r} is not supported; these are: {', '.join(_SCALINGS)}")
    if settings.number("partial_rotary_factor", 1) != 1:
        raise ModelError("'partial_rotary_factor' in config.json is not supported")
    if head_dim % 2:
        raise ModelError(f"RoPE needs an even head size, and config.json gives {head_dim}")
    # In float32, as the models were trained: far positions magnify any difference.
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / head_dim
    periods = (settings.number("rope_theta", 10_000) ** exponents.astype(float)).astype(np.float32)
    return RopeSpec(tuple(_SCALINGS[kind](1 / periods, settings).tolist()))


def _llama3(frequencies: np.ndarray, settings: Config) -> np.ndarray:
    """Slows the pairs that turn few times in the original context, and blends in between."""
    turns = settings.size("original_max_position_embeddings") * frequencies / (2 * np.pi)
    low, high = settings.number("low_freq_factor"), settings.number("high_freq_factor")
    kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else turns >= high
    return frequencies * kept + frequencies * (1 - kept) / settings.number("factor")


_SCALINGS: dict[str, Callable[[np.ndarray, Config], np.ndarray]] = {
    "default": lambda frequencies, _: frequencies,
    "linear": lambda frequencies, settings: frequencies / settings.number("factor"),
    "llama3": _llama3,
}
