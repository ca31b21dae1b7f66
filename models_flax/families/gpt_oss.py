"""gpt-oss: attention sinks, and experts with biases and a clamped SwiGLU."""

from dataclasses import replace

from jax_engine.models_flax.config import Config
from jax_engine.models_flax.families import common
from jax_engine.models_flax.families.llama import llama_layer
from jax_engine.models_flax.layers.moe import MoeSpec
from jax_engine.models_flax.names import Names
from jax_engine.models_flax.spec import ModelSpec

_NAMES = Names(router="mlp.router", interleaved_experts=True)
_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


def gpt_oss(config: Config) -> ModelSpec:
    config = config.with_defaults(
        head_dim=64,
        num_key_value_heads=8,
        max_position_embeddings=131_072,
        sliding_window=128,
        rms_norm_eps=1e-5,
        rope_theta=150_000,
        attention_bias=True,
    )
    if not (config.section("rope_parameters") or config.section("rope_scaling")):
        config = Config({**config.values, "rope_scaling": _YARN})
    if config.section("quantization_config"):  # The published files name no dtype.
        config = config.with_defaults(torch_dtype="bfloat16")
    clamp = config.number("swiglu_limit", 7), config.number("swiglu_alpha", 1.702)
    moe = MoeSpec(
        expert=common.read_mlp(config, bias=True, clamp=clamp),
        num_experts=config.size("num_local_experts", config.size("num_experts", 128)),
        top_k=config.size("num_experts_per_tok", 4),
        router_bias=True,
    )
    layer = replace(llama_layer(config, sinks=True, **common.attention_biases(config)), mlp=moe)
    layers = common.with_windows(config, layer, lambda number: number % 2 == 0)
    return common.read_model(config, layers, names=_NAMES)
