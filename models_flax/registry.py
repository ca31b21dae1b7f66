"""From a config.json to a spec, for each supported family."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from jax_engine.console import notice
from jax_engine.errors import ModelError
from jax_engine.models_flax.config import Config
from jax_engine.models_flax.families import bert, gemma, gemma4, gpt2, llama, phi, poolers, qwen
from jax_engine.models_flax.spec import ModelSpec

# By the start of its architectures' names: each family's reader, and the model_types that stand
# for it in a config that names no architecture.
FAMILIES: dict[str, tuple[Callable[[Config], ModelSpec], tuple[str, ...]]] = {
    "Llama": (llama.llama, ("llama", "LLaMAForCausalLM")),  # The first converted checkpoints.
    "Mistral": (llama.mistral, ("mistral",)),
    "Mixtral": (llama.mixtral, ("mixtral",)),
    "Qwen2": (qwen.qwen2, ("qwen2",)),
    "Qwen3": (qwen.qwen3, ("qwen3",)),
    "Qwen3Moe": (qwen.qwen3_moe, ("qwen3_moe",)),
    "Gemma2": (gemma.gemma2, ("gemma2",)),
    "Gemma3": (gemma.gemma3, ("gemma3", "gemma3_text")),
    "Gemma4": (gemma4.gemma4, ("gemma4", "gemma4_text")),
    "Gemma4Unified": (gemma4.gemma4_unified, ("gemma4_unified", "gemma4_unified_text")),
    "Phi3": (phi.phi3, ("phi3",)),
    "GPT2": (gpt2.gpt2, ("gpt2",)),
    "Bert": (bert.bert, ("bert",)),
    "Roberta": (bert.roberta, ("roberta",)),
    "XLMRoberta": (bert.roberta, ("xlm-roberta",)),
}
_SUFFIXES = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel", *poolers.SUFFIXES)
_ARCHITECTURE = re.compile(f"(?:FSDP)?(\\w+?)(?:Text)?({'|'.join(_SUFFIXES)})")
# Trainers save the name of the class that wraps the model. Its model_type then gives the family.
_WRAPPER = re.compile(
    r"(?:FSDP)?(?:OptimizedModule|(?:Distributed|FullySharded)?DataParallel|DeepSpeedEngine"
    rf"|\w+WithValueHead|(?:Peft|Lora)Model({'|'.join(_SUFFIXES)})?)"
)
MAX_LAYERS = 1024


def text_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """A multimodal config keeps the text model's settings in a section. Outer ones win."""
    inner = Config(values).section("text_config")
    return {**inner, **{k: v for k, v in values.items() if v is not None or k not in inner}}


def by_model_type(values: dict[str, Any]) -> dict[str, Any]:
    """Where the architecture and the model_type name two families, transformers goes by type."""
    match, model_type = _match(_name_in(values)), values.get("model_type")
    if match is None or not model_type or (family := _family_of(model_type)) == match[1]:
        return values
    if family is None:
        notice(f"config.json's model_type {model_type!r} is unknown, so it is read as {match[0]}")
        return values
    notice(f"config.json names {match[0]}, and is read as its model_type says, as {family}")
    return {**values, "architectures": [f"{family}{match[2]}"]}


def read_spec(values: Mapping[str, Any]) -> ModelSpec:
    config = Config(text_settings(values))
    family, suffix = _architecture(values)
    config.refuse("configuration_files")
    if not family.startswith("Gemma4"):
        config.refuse("per_layer_config")
    for key in ("num_hidden_layers", "n_layer"):
        if config.size(key, 1) > MAX_LAYERS:
            raise ModelError(f"{key} in config.json is above the limit of {MAX_LAYERS}")

    spec = FAMILIES[family][0](config)
    if spec.is_causal and not config.flag("is_causal", True):
        spec = _bidirectional(spec)
    is_bare_encoder = spec.is_encoder and suffix not in poolers.SUFFIXES
    spec = poolers.with_pooler(spec, config, "Model" if is_bare_encoder else suffix)
    if spec.pooler is None and not spec.is_causal:
        raise ModelError(
            "is_causal is false in config.json, and such a model cannot generate: give "
            "runner='pooling', or set is_causal in hf_overrides"
        )
    return spec


def _architecture(values: Mapping[str, Any]) -> tuple[str, str]:
    """The family, and what follows it in the architecture's name."""
    name, by_type = _name_in(values), _family_of(values.get("model_type"))
    if match := _match(name):
        return match[1], match[2]
    if family := _family_of(name):
        return family, ""
    if by_type and (match := _WRAPPER.fullmatch(name)):
        return by_type, match[1] or ""
    if "AutoModelForCausalLM" in Config(values).section("auto_map"):
        raise ModelError(f"architecture {name!r} needs remote code, which jax-engine never runs")
    # Any other subclass may compute something else than the family that its model_type names.
    cure = f". If it computes what {by_type} does, set `architectures` in hf_overrides"
    raise ModelError(
        f"architecture {name!r} is not supported; the families are: {', '.join(FAMILIES)}"
        + (cure if by_type else "")
    )


def _match(name: str) -> re.Match[str] | None:
    match = _ARCHITECTURE.fullmatch(name)
    return match if match and match[1] in FAMILIES else None


def _name_in(values: Mapping[str, Any]) -> str:
    names = values.get("architectures") or values.get("model_type")
    return str(names[0] if isinstance(names, list) else names)


def _family_of(model_type: object) -> str | None:
    return next((name for name, (_, types) in FAMILIES.items() if model_type in types), None)


def _bidirectional(spec: ModelSpec) -> ModelSpec:
    """The kernels have no window on both sides, so a text must be too short to need one."""
    reach = min((each.window + 1 for each in spec.layers if each.window), default=None)
    if reach is not None and reach < spec.max_positions:
        notice(f"with is_causal false, the sliding_window limits a text to {reach} tokens")
        spec = replace(spec, max_positions=reach)
    layers = (replace(x, window=None, mixer=replace(x.mixer, is_causal=False)) for x in spec.layers)
    return replace(spec, layers=tuple(layers))
