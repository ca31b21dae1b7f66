"""From a config.json and the image processor's settings to a tower's spec."""

from collections.abc import Callable, Mapping
from typing import Any

from jax_engine.errors import ModelError
from jax_engine.models_flax.config import Config
from jax_engine.models_flax.registry import family_of_config
from jax_engine.models_flax.spec import ModelSpec, VisionSpec
from jax_engine.models_flax.vision import gemma4, qwen, siglip

TOWERS: dict[str, Callable[[Config, ModelSpec, Config], VisionSpec]] = {
    **dict.fromkeys(("Idefics3", "SmolVLM"), siglip.smolvlm),
    "Gemma3": siglip.gemma3,
    "Gemma4": gemma4.gemma4,
    **dict.fromkeys(("Qwen3VL", "Qwen3VLMoe"), qwen.qwen3_vl),
    **dict.fromkeys(("Qwen3_5", "Qwen3_5Moe"), qwen.qwen3_5),
}


def read_vision(
    values: Mapping[str, Any], text: ModelSpec, processor: Mapping[str, Any]
) -> VisionSpec:
    reader = TOWERS.get(family_of_config(values) or "")
    if reader is None or not values.get("vision_config") or text.pooler is not None:
        raise ModelError(
            f"only models that generate, of these families, take images: {', '.join(TOWERS)}"
        )
    return reader(Config(values), text, Config(processor, "the image processor's settings"))
