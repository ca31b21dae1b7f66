"""Qwen2, Qwen3 and Qwen3-MoE."""

from dataclasses import replace

from jax_engine.models_flax.config import Config
from jax_engine.models_flax.families.common import attention_biases, read_layers, read_model
from jax_engine.models_flax.spec import ExpertsSpec, LayerSpec, ModelSpec

_DEFAULTS = {"max_position_embeddings": 32_768, "sliding_window": 4096}


def qwen2(config: Config) -> ModelSpec:
    config = config.with_defaults(**_DEFAULTS)
    return read_model(config, _layers(config, config.count("max_window_layers", 28)), qkv_bias=True)


def qwen3(config: Config) -> ModelSpec:
    config = config.with_defaults(head_dim=128, **_DEFAULTS)
    layers = _layers(config, config.count("max_window_layers", 28))
    return read_model(config, layers, qk_norm=True, **attention_biases(config))


def qwen3_moe(config: Config) -> ModelSpec:
    config = config.with_defaults(num_key_value_heads=4, **_DEFAULTS)
    experts = ExpertsSpec(
        count=config.size("num_experts", config.size("num_local_experts", 128)),
        chosen=config.size("num_experts_per_tok", 8),
        size=config.size("moe_intermediate_size", 768),
        normalizes=config.flag("norm_topk_prob", False),
    )
    step, dense = config.size("decoder_sparse_step", 1), config.items("mlp_only_layers", int)
    layers = [
        layer
        if number in dense or (number + 1) % step
        else replace(layer, shape=replace(layer.shape, mlp_size=0, experts=experts))
        for number, layer in enumerate(_layers(config, 0))
    ]
    return read_model(config, layers, qk_norm=True, **attention_biases(config))


def _layers(config: Config, first_sliding: int) -> list[LayerSpec]:
    if not config.flag("use_sliding_window", False):
        config = Config({**config.values, "sliding_window": None})
    return read_layers(config, lambda number: number >= first_sliding)
