"""Llama 2 and 3, Mistral and Mixtral."""

from jax_engine.models_flax.config import Config
from jax_engine.models_flax.families.common import attention_biases, read_layers, read_model
from jax_engine.models_flax.names import Names
from jax_engine.models_flax.spec import ExpertsSpec, ModelSpec

_MISTRAL_DEFAULTS = {"num_key_value_heads": 8, "max_position_embeddings": 131_072}


def llama(config: Config) -> ModelSpec:
    # Llama has no window, whatever a config that was copied from another family says.
    layers = read_layers(Config({**config.values, "layer_types": None}), lambda _: False)
    mlp_bias = config.flag("mlp_bias", False)
    return read_model(config, layers, mlp_bias=mlp_bias, **attention_biases(config))


def mistral(config: Config) -> ModelSpec:
    config = config.with_defaults(sliding_window=4096, **_MISTRAL_DEFAULTS)
    return read_model(config, read_layers(config, lambda _: True))


def mixtral(config: Config) -> ModelSpec:
    config = config.with_defaults(rope_theta=1e6, rms_norm_eps=1e-5, **_MISTRAL_DEFAULTS)
    experts = ExpertsSpec(
        count=config.size("num_local_experts", 8),
        chosen=config.size("num_experts_per_tok", 2),
        size=config.size("intermediate_size"),
    )
    names = Names(
        router="block_sparse_moe.gate",
        expert="block_sparse_moe.experts.{}.",
        expert_gate_up=("w1", "w3"),
        expert_down="w2",
    )
    layers = read_layers(config, lambda _: True, mlp_size=0, experts=experts)
    return read_model(config, layers, names=names)
