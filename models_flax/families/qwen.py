"""Qwen2, Qwen3, Qwen3-MoE, and the text models of Qwen3-VL."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from jax_engine.models_flax.config import Config
from jax_engine.models_flax.families.common import (
    attention_biases,
    read_mlp,
    read_model,
    with_windows,
)
from jax_engine.models_flax.families.llama import llama_layer
from jax_engine.models_flax.layers.moe import MoeSpec
from jax_engine.models_flax.names import Names
from jax_engine.models_flax.rope import with_mrope
from jax_engine.models_flax.spec import LayerSpec, ModelSpec

_DEFAULTS = {"max_position_embeddings": 32_768, "sliding_window": 4096}


def qwen2(config: Config) -> ModelSpec:
    config = config.with_defaults(**_DEFAULTS)
    return read_model(config, _layers(config, config.count("max_window_layers", 28), qkv_bias=True))


def qwen3(config: Config) -> ModelSpec:
    config = config.with_defaults(head_dim=128, **_DEFAULTS)
    first = config.count("max_window_layers", 28)
    return read_model(config, _layers(config, first, qk_norm=True, **attention_biases(config)))


def qwen3_moe(config: Config) -> ModelSpec:
    config = config.with_defaults(num_key_value_heads=4, **_DEFAULTS)
    moe = MoeSpec(
        expert=read_mlp(config, size=config.size("moe_intermediate_size", 768)),
        num_experts=config.size("num_experts", config.size("num_local_experts", 128)),
        top_k=config.size("num_experts_per_tok", 8),
        renormalizes=config.flag("norm_topk_prob", False),
    )
    layers = _layers(config, 0, qk_norm=True, **attention_biases(config))
    return read_model(config, with_experts(config, layers, moe))


def qwen3_vl(config: Config) -> ModelSpec:
    return _for_vision(qwen3, config.with_defaults(num_key_value_heads=32))


def qwen3_vl_moe(config: Config) -> ModelSpec:
    defaults = {"num_local_experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 1408}
    config = config.with_defaults(num_key_value_heads=16, **defaults)
    return _for_vision(qwen3_moe, Config({**config.values, "norm_topk_prob": True}))


def _for_vision(read: Callable[[Config], ModelSpec], config: Config) -> ModelSpec:
    spec = read(config.with_defaults(rope_theta=5e5, max_position_embeddings=128_000))
    rope = with_mrope(spec.ropes[0], config, [24, 20, 20])
    names = Names(body="model.language_model.", unused=(r"(^|\.)visual\.",))
    return replace(spec, layers=tuple(replace(x, rope=rope) for x in spec.layers), names=names)


def with_experts(config: Config, layers: list[LayerSpec], moe: MoeSpec) -> list[LayerSpec]:
    step, dense = config.size("decoder_sparse_step", 1), config.items("mlp_only_layers", int)
    return [
        layer if number in dense or (number + 1) % step else replace(layer, mlp=moe)
        for number, layer in enumerate(layers)
    ]


def _layers(config: Config, first_sliding: int, **attention: Any) -> list[LayerSpec]:
    if not config.flag("use_sliding_window", False):
        config = Config({**config.values, "sliding_window": None})
    return with_windows(config, llama_layer(config, **attention), lambda n: n >= first_sliding)
