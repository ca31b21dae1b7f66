"""From a config.json to a spec, for each supported family."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from jax_engine.console import notice
from jax_engine.errors import ModelError
from jax_engine.models_flax import plugins
from jax_engine.models_flax.config import Config
from jax_engine.models_flax.families import (
    bert,
    common,
    deepseek,
    gemma,
    gemma4,
    gpt2,
    gpt_oss,
    granite,
    llama,
    mistral,
    modernbert,
    mpnet,
    olmo,
    phi,
    poolers,
    qwen,
    qwen3_5,
)
from jax_engine.models_flax.spec import ModelSpec

# By the start of its architectures' names: each family's reader, and the model_types that stand
# for it in a config that names no architecture.
FAMILIES: dict[str, tuple[Callable[[Config], ModelSpec], tuple[str, ...]]] = {
    "Llama": (llama.llama, ("llama", "LLaMAForCausalLM")),  # The first converted checkpoints.
    "SmolLM3": (llama.smollm3, ("smollm3",)),
    "Idefics3": (llama.smolvlm, ("idefics3",)),
    "SmolVLM": (llama.smolvlm, ("smolvlm",)),
    "Mistral": (mistral.mistral, ("mistral",)),
    "Ministral": (mistral.mistral, ("ministral",)),
    "Ministral3": (mistral.ministral3, ("ministral3",)),
    "Mistral3": (mistral.mistral3, ("mistral3",)),
    "Mixtral": (mistral.mixtral, ("mixtral",)),
    "Qwen2": (qwen.qwen2, ("qwen2",)),
    "Qwen3": (qwen.qwen3, ("qwen3",)),
    "Qwen3Moe": (qwen.qwen3_moe, ("qwen3_moe",)),
    "Qwen3VL": (qwen.qwen3_vl, ("qwen3_vl", "qwen3_vl_text")),
    "Qwen3VLMoe": (qwen.qwen3_vl_moe, ("qwen3_vl_moe", "qwen3_vl_moe_text")),
    "Qwen3Next": (qwen3_5.qwen3_next, ("qwen3_next",)),
    "Qwen3_5": (qwen3_5.qwen3_5, ("qwen3_5", "qwen3_5_text")),
    "Qwen3_5Moe": (qwen3_5.qwen3_5_moe, ("qwen3_5_moe", "qwen3_5_moe_text")),
    "GptOss": (gpt_oss.gpt_oss, ("gpt_oss",)),
    "DeepseekV3": (deepseek.deepseek_v3, ("deepseek_v3", "kimi_k2", "kimi_k25")),
    "Glm4Moe": (deepseek.glm4_moe, ("glm4_moe",)),
    "Glm4MoeLite": (deepseek.glm4_moe_lite, ("glm4_moe_lite",)),
    "Olmo2": (olmo.olmo2, ("olmo2",)),
    "Olmo3": (olmo.olmo3, ("olmo3",)),
    "Granite": (granite.granite, ("granite",)),
    "Gemma2": (gemma.gemma2, ("gemma2",)),
    "Gemma3": (gemma.gemma3, ("gemma3", "gemma3_text")),
    "Gemma4": (gemma4.gemma4, ("gemma4", "gemma4_text")),
    "Gemma4Unified": (gemma4.gemma4_unified, ("gemma4_unified", "gemma4_unified_text")),
    "Phi3": (phi.phi3, ("phi3",)),
    "GPT2": (gpt2.gpt2, ("gpt2",)),
    "Bert": (bert.bert, ("bert",)),
    "Roberta": (bert.roberta, ("roberta",)),
    "XLMRoberta": (bert.roberta, ("xlm-roberta",)),
    "DistilBert": (bert.distilbert, ("distilbert",)),
    "MPNet": (mpnet.mpnet, ("mpnet",)),
    "ModernBert": (modernbert.modernbert, ("modernbert",)),
}
_OTHER_NAMES = {"KimiK25": "DeepseekV3", "Kimi_K25": "DeepseekV3"}
_WITH_INDEXER = ("deepseek_v32", "deepseek_v4", "glm_moe_dsa", "qwen4_exp", "qwen4_exp_text")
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
    name, model_type = _name_in(values), values.get("model_type")
    if not model_type or (match := _match(name)) is None or plugins.is_registered(name):
        return values
    if (family := _family_of(model_type)) == match[0] or model_type in _WITH_INDEXER:
        return values
    if family is None:
        notice(f"config.json's model_type {model_type!r} is unknown, so it is read as {name}")
        return values
    notice(f"config.json names {name}, and is read as its model_type says, as {family}")
    return {**values, "architectures": [f"{family}{match[1]}"]}


def read_spec(values: Mapping[str, Any]) -> ModelSpec:
    name = _name_in(values)
    if own := plugins.find(name, is_built_in=bool(_match(name) or _family_of(name))):
        if _match(own.base) is None:
            raise ModelError(f"the base of {name}, {own.base!r}, is no built-in architecture")
        values = plugins.translate(own, values)
    config = Config(text_settings(values))
    if "index_topk" in config.values or values.get("model_type") in _WITH_INDEXER:
        raise ModelError(
            f"{name} needs a sparse attention indexer (index_topk), which is not supported"
        )
    family, suffix = _architecture(values)
    config.refuse("configuration_files")
    if not family.startswith("Gemma4"):
        config.refuse("per_layer_config")
    for key in ("num_hidden_layers", "n_layer", "n_layers"):
        if config.size(key, 1) > MAX_LAYERS:
            raise ModelError(f"{key} in config.json is above the limit of {MAX_LAYERS}")

    spec = FAMILIES[family][0](config)
    if spec.is_causal and not config.flag("is_causal", True):
        spec = replace(spec, layers=tuple(common.bidirectional(x, x.window) for x in spec.layers))
    if own is not None:
        spec = plugins.customize(own, spec, config)
    is_bare_encoder = spec.is_encoder and suffix not in poolers.SUFFIXES
    spec = poolers.with_pooler(spec, config, "Model" if is_bare_encoder else suffix)
    if spec.pooler is None and not spec.is_causal:
        key = "use_bidirectional_attention" if config.flag("is_causal", True) else "is_causal"
        raise ModelError(
            f"{key} is {str(config.values[key]).lower()} in config.json, and such a model cannot "
            f"generate: give runner='pooling', or set {key} in hf_overrides"
        )
    return spec


def family_of_config(values: Mapping[str, Any]) -> str | None:
    """None for a family that is not built in."""
    name = _name_in(values)
    return None if plugins.is_registered(name) else _architecture(values)[0]


def _architecture(values: Mapping[str, Any]) -> tuple[str, str]:
    """The family, and what follows it in the architecture's name."""
    name, by_type = _name_in(values), _family_of(values.get("model_type"))
    if known := _match(name):
        return known
    if family := _family_of(name):
        return family, ""
    if by_type and (match := _WRAPPER.fullmatch(name)):
        return by_type, match[1] or ""
    cure = "jax_engine.register_model can add it"
    if "AutoModelForCausalLM" in Config(values).section("auto_map"):
        raise ModelError(
            f"architecture {name!r} needs remote code, which jax-engine never runs; {cure}"
        )
    if by_type:  # Any other subclass may compute something else than its model_type's family.
        cure += f". If it computes what {by_type} does, set `architectures` in hf_overrides"
    raise ModelError(
        f"architecture {name!r} is not supported; the families are: {', '.join(FAMILIES)}. {cure}"
    )


def _match(name: str) -> tuple[str, str] | None:
    match = _ARCHITECTURE.fullmatch(name)
    family = match and _OTHER_NAMES.get(match[1], match[1])
    return (family, match[2]) if match and family in FAMILIES else None


def _name_in(values: Mapping[str, Any]) -> str:
    names = values.get("architectures") or values.get("model_type")
    return str(names[0] if isinstance(names, list) else names)


def _family_of(model_type: object) -> str | None:
    return next((name for name, (_, types) in FAMILIES.items() if model_type in types), None)
