"""From a config.json to a spec, for each supported family."""

from collections.abc import Mapping
from typing import Any

from jax_engine.errors import ModelError
from jax_engine.models_flax.config import Config
from jax_engine.models_flax.rope import read_rope
from jax_engine.models_flax.spec import ModelSpec
from jax_engine.pallas_kernels.attention.interface import MAX_HEAD_DIM


def _llama(config: Config) -> ModelSpec:
    if (activation := config.text("hidden_act", "silu")) not in ("silu", "swish"):
        raise ModelError(f"hidden_act {activation!r} is not supported; 'silu' is")
    hidden_size, num_heads = config.size("hidden_size"), config.size("num_attention_heads")
    head_dim = config.size("head_dim", hidden_size // num_heads)
    return ModelSpec(
        vocab_size=config.size("vocab_size"),
        hidden_size=hidden_size,
        mlp_size=config.size("intermediate_size"),
        num_layers=config.size("num_hidden_layers"),
        num_heads=num_heads,
        num_kv_heads=config.size("num_key_value_heads", num_heads),
        head_dim=head_dim,
        max_positions=config.size("max_position_embeddings", 2048),
        norm_eps=config.number("rms_norm_eps", 1e-6),
        rope=read_rope(config, head_dim),
        tied_head=config.flag("tie_word_embeddings", False),
        attention_bias=config.flag("attention_bias", False),
        mlp_bias=config.flag("mlp_bias", False),
        checkpoint_dtype=config.text("dtype", config.text("torch_dtype", "float32")),
    )


_FAMILIES = {"LlamaForCausalLM": _llama}
# For a config that names no architecture, and for the first converted Llama checkpoints.
_ALIASES = {"llama": "LlamaForCausalLM", "LLaMAForCausalLM": "LlamaForCausalLM"}


def read_spec(values: Mapping[str, Any]) -> ModelSpec:
    config = Config(values)
    names = values.get("architectures") or values.get("model_type")
    name = str(names[0] if isinstance(names, list) else names)
    family = _FAMILIES.get(_ALIASES.get(name, name))
    remote_code = config.section("auto_map")
    if "AutoModelForCausalLM" in remote_code and family is None:
        raise ModelError(f"architecture {name!r} needs remote code, which jax-engine never runs")
    if family is None:
        raise ModelError(
            f"architecture {name!r} is not supported; these are: {', '.join(_FAMILIES)}"
        )
    if quantization := config.section("quantization_config"):
        method = quantization.get("quant_method")
        raise ModelError(f"the checkpoint is quantized ({method!r}), which is not supported")

    spec = family(config)
    if spec.num_heads % spec.num_kv_heads:
        raise ModelError(
            f"config.json has {spec.num_heads} attention heads, "
            f"which is no multiple of its {spec.num_kv_heads} KV heads"
        )
    if spec.head_dim > MAX_HEAD_DIM:
        raise ModelError(f"head size {spec.head_dim} is above the limit of {MAX_HEAD_DIM}")
    return spec
