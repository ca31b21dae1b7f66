"""From a config.json to a spec, for each supported family."""

from collections.abc import Callable, Mapping
from typing import Any

from jax_engine.errors import ModelError
from jax_engine.models_flax.config import Config
from jax_engine.models_flax.families import gemma, gpt2, llama, phi, qwen
from jax_engine.models_flax.spec import ModelSpec
from jax_engine.pallas_kernels.attention.interface import MAX_HEAD_DIM

# Each architecture's reader, and the model_type that stands for it in a config that names none.
_FAMILIES: dict[str, tuple[Callable[[Config], ModelSpec], str]] = {
    "LlamaForCausalLM": (llama.llama, "llama"),
    "MistralForCausalLM": (llama.mistral, "mistral"),
    "MixtralForCausalLM": (llama.mixtral, "mixtral"),
    "Qwen2ForCausalLM": (qwen.qwen2, "qwen2"),
    "Qwen3ForCausalLM": (qwen.qwen3, "qwen3"),
    "Qwen3MoeForCausalLM": (qwen.qwen3_moe, "qwen3_moe"),
    "Gemma2ForCausalLM": (gemma.gemma2, "gemma2"),
    "Gemma3ForCausalLM": (gemma.gemma3, "gemma3_text"),
    "Gemma3ForConditionalGeneration": (gemma.gemma3, "gemma3"),
    "Gemma4ForCausalLM": (gemma.gemma4, "gemma4_text"),
    "Gemma4ForConditionalGeneration": (gemma.gemma4, "gemma4"),
    "Gemma4UnifiedForCausalLM": (gemma.gemma4_unified, "gemma4_unified_text"),
    "Gemma4UnifiedForConditionalGeneration": (gemma.gemma4_unified, "gemma4_unified"),
    "Phi3ForCausalLM": (phi.phi3, "phi3"),
    "GPT2LMHeadModel": (gpt2.gpt2, "gpt2"),
}
_ALIASES = {
    "LLaMAForCausalLM": "LlamaForCausalLM",  # The first converted Llama checkpoints.
    **{model_type: name for name, (_, model_type) in _FAMILIES.items()},
}
MAX_LAYERS = 1024


def text_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """A multimodal config keeps the text model's settings in a section. Outer ones win."""
    inner = Config(values).section("text_config")
    return {**inner, **{k: v for k, v in values.items() if v is not None or k not in inner}}


def read_spec(values: Mapping[str, Any]) -> ModelSpec:
    config = Config(text_settings(values))
    names = values.get("architectures") or values.get("model_type")
    name = str(names[0] if isinstance(names, list) else names)
    family = _FAMILIES.get(_ALIASES.get(name, name))
    if "AutoModelForCausalLM" in config.section("auto_map") and family is None:
        raise ModelError(f"architecture {name!r} needs remote code, which jax-engine never runs")
    if family is None:
        raise ModelError(
            f"architecture {name!r} is not supported; these are: {', '.join(_FAMILIES)}"
        )
    for key in ("num_hidden_layers", "n_layer"):
        if config.size(key, 1) > MAX_LAYERS:
            raise ModelError(f"{key} in config.json is above the limit of {MAX_LAYERS}")

    spec = family[0](config)
    for shape in {layer.shape for layer in spec.layers}:
        if spec.num_heads % shape.num_kv_heads:
            raise ModelError(
                f"config.json has {spec.num_heads} attention heads, "
                f"which is no multiple of its {shape.num_kv_heads} KV heads"
            )
        if shape.head_dim > MAX_HEAD_DIM:
            raise ModelError(f"head size {shape.head_dim} is above the limit of {MAX_HEAD_DIM}")
        if shape.experts and shape.experts.chosen > shape.experts.count:
            raise ModelError(
                f"config.json chooses {shape.experts.chosen} of {shape.experts.count} experts"
            )
    return spec
