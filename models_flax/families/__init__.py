"""From a config.json to a spec, for each supported family."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from jax_engine.errors import ModelError
from jax_engine.models_flax.config import Config
from jax_engine.models_flax.families import bert, gemma, gpt2, llama, phi, poolers, qwen
from jax_engine.models_flax.spec import ModelSpec
from jax_engine.pallas_kernels.attention.interface import MAX_HEAD_DIM

# By the start of its architectures' names: each family's reader, and the model_types that stand
# for it in a config that names no architecture.
_FAMILIES: dict[str, tuple[Callable[[Config], ModelSpec], tuple[str, ...]]] = {
    "Llama": (llama.llama, ("llama", "LLaMAForCausalLM")),  # The first converted checkpoints.
    "Mistral": (llama.mistral, ("mistral",)),
    "Mixtral": (llama.mixtral, ("mixtral",)),
    "Qwen2": (qwen.qwen2, ("qwen2",)),
    "Qwen3": (qwen.qwen3, ("qwen3",)),
    "Qwen3Moe": (qwen.qwen3_moe, ("qwen3_moe",)),
    "Gemma2": (gemma.gemma2, ("gemma2",)),
    "Gemma3": (gemma.gemma3, ("gemma3", "gemma3_text")),
    "Gemma4": (gemma.gemma4, ("gemma4", "gemma4_text")),
    "Gemma4Unified": (gemma.gemma4_unified, ("gemma4_unified", "gemma4_unified_text")),
    "Phi3": (phi.phi3, ("phi3",)),
    "GPT2": (gpt2.gpt2, ("gpt2",)),
    "Bert": (bert.bert, ("bert",)),
    "Roberta": (bert.roberta, ("roberta",)),
    "XLMRoberta": (bert.roberta, ("xlm-roberta",)),
}
_SUFFIXES = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel", *poolers.SUFFIXES)
_ARCHITECTURE = re.compile(f"({'|'.join(_FAMILIES)})(?:Text)?({'|'.join(_SUFFIXES)})")
MAX_LAYERS = MAX_EXPERTS = 1024


def text_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """A multimodal config keeps the text model's settings in a section. Outer ones win."""
    inner = Config(values).section("text_config")
    return {**inner, **{k: v for k, v in values.items() if v is not None or k not in inner}}


def read_spec(values: Mapping[str, Any]) -> ModelSpec:
    config = Config(text_settings(values))
    names = values.get("architectures") or values.get("model_type")
    name = str(names[0] if isinstance(names, list) else names)
    match = _ARCHITECTURE.fullmatch(name)
    by_type = (family for family, (_, model_types) in _FAMILIES.items() if name in model_types)
    family, suffix = match.groups() if match else (next(by_type, None), "")
    if "AutoModelForCausalLM" in config.section("auto_map") and family is None:
        raise ModelError(f"architecture {name!r} needs remote code, which jax-engine never runs")
    if family is None:
        raise ModelError(
            f"architecture {name!r} is not supported; the families are: {', '.join(_FAMILIES)}"
        )
    for key in ("num_hidden_layers", "n_layer"):
        if config.size(key, 1) > MAX_LAYERS:
            raise ModelError(f"{key} in config.json is above the limit of {MAX_LAYERS}")

    spec = _FAMILIES[family][0](config)
    is_bare_encoder = spec.is_encoder and suffix not in poolers.SUFFIXES
    spec = poolers.with_pooler(spec, config, "Model" if is_bare_encoder else suffix)
    for shape in {layer.shape for layer in spec.layers}:
        if spec.num_heads % shape.num_kv_heads:
            raise ModelError(
                f"config.json has {spec.num_heads} attention heads, "
                f"which is no multiple of its {shape.num_kv_heads} KV heads"
            )
        if shape.head_dim > MAX_HEAD_DIM:
            raise ModelError(f"head size {shape.head_dim} is above the limit of {MAX_HEAD_DIM}")
        if shape.experts and shape.experts.count > MAX_EXPERTS:
            raise ModelError(f"{shape.experts.count} experts are above the limit of {MAX_EXPERTS}")
        if shape.experts and shape.experts.chosen > shape.experts.count:
            raise ModelError(
                f"config.json chooses {shape.experts.chosen} of {shape.experts.count} experts"
            )
    return spec
