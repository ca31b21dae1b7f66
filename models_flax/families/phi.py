"""Phi-3, Phi-4 and Phi-4-mini."""

from jax_engine.models_flax.config import Config
from jax_engine.models_flax.families import common
from jax_engine.models_flax.families.llama import LlamaLayer
from jax_engine.models_flax.names import Names
from jax_engine.models_flax.rope import read_rope, rope_settings
from jax_engine.models_flax.spec import LayerSpec, ModelSpec

_NAMES = Names(qkv=("self_attn.qkv_proj",), gate_up=("mlp.gate_up_proj",))


def phi3(config: Config) -> ModelSpec:
    config = config.with_defaults(max_position_embeddings=4096, rms_norm_eps=1e-5)
    settings = {"original_max_position_embeddings": 4096, **rope_settings(config)}
    if settings.get("rope_type") in ("su", "yarn"):  # Its earlier names, in this family.
        settings["rope_type"] = "longrope"
    attention, longest = common.read_attention(config), common.max_positions(config)
    layer = LayerSpec(
        module=LlamaLayer,
        mixer=attention,
        mlp=common.read_mlp(config),
        rope=read_rope(settings, attention.head_dim, longest, may_be_partial=True),
        window=common.window_of(config, common.SLIDING),
    )
    return common.read_model(config, [layer] * config.size("num_hidden_layers"), names=_NAMES)
