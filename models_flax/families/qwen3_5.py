"""Qwen3.5, 3.6 and Qwen3-Next. Most of their layers are Gated DeltaNet, and the rest attention."""

from dataclasses import replace

from jax_engine.models_flax.config import Config
from jax_engine.models_flax.context import NormSpec
from jax_engine.models_flax.families import common
from jax_engine.models_flax.families.llama import llama_layer
from jax_engine.models_flax.families.qwen import with_experts
from jax_engine.models_flax.layers.delta_net import DeltaNetSpec
from jax_engine.models_flax.layers.moe import MoeSpec
from jax_engine.models_flax.names import MtpNames, Names
from jax_engine.models_flax.rope import with_mrope
from jax_engine.models_flax.spec import LayerSpec, ModelSpec

_LINEAR, _SHARED_GATE = "linear_attention", "mlp.shared_expert_gate"
_NAMES = Names(
    shared_expert="mlp.shared_expert.",
    dense=(_SHARED_GATE, "in_proj_a", "in_proj_b", "in_proj_ba"),
    unused=(r"(^|\.)(visual|mtp)\.",),
    mtp=MtpNames(
        body="mtp.",
        layer="layers.0.",
        embedding_norm="pre_fc_norm_embedding",
        hidden_norm="pre_fc_norm_hidden",
        projection="fc",
        final_norm="norm",
    ),
)
_DEFAULTS = {"head_dim": 256, "max_position_embeddings": 32_768, "partial_rotary_factor": 0.25}


def qwen3_5(config: Config) -> ModelSpec:
    config = config.with_defaults(num_key_value_heads=4, **_DEFAULTS)
    return _model(config, _layers(config))


def qwen3_5_moe(config: Config) -> ModelSpec:
    # No layer is dense, so its files have no size for one.
    config = config.with_defaults(num_key_value_heads=2, intermediate_size=1, **_DEFAULTS)
    moe = _moe(config.with_defaults(num_experts=256, num_experts_per_tok=8))
    return _model(config, [replace(layer, mlp=moe) for layer in _layers(config)])


def qwen3_next(config: Config) -> ModelSpec:
    config = config.with_defaults(num_key_value_heads=2, **_DEFAULTS)
    moe = _moe(config.with_defaults(num_experts=512, num_experts_per_tok=10))
    moe = replace(moe, renormalizes=config.flag("norm_topk_prob", True))
    return _model(config, with_experts(config, _layers(config, is_fused_by_head=True), moe))


def _layers(config: Config, *, is_fused_by_head: bool = False) -> list[LayerSpec]:
    config.choice("hidden_act", ["silu", "swish"], "silu")  # The convolution's too.
    config.choice("output_gate_type", ["silu", "swish"], "silu")
    config.choice("attn_output_gate", [True], True)
    biases = common.attention_biases(config)
    full = llama_layer(config, partial_rope=True, qk_norm=True, output_gate=True, **biases)
    assert full.rope is not None
    full = replace(full, rope=with_mrope(full.rope, config, [11, 11, 10]))
    delta_net = DeltaNetSpec(
        key_heads=config.size("linear_num_key_heads", 16),
        value_heads=config.size("linear_num_value_heads", 32),
        key_dim=config.size("linear_key_head_dim", 128),
        value_dim=config.size("linear_value_head_dim", 128),
        conv_width=config.size("linear_conv_kernel_dim", 4),
        is_fused_by_head=is_fused_by_head,
    )
    interval = config.size("full_attention_interval", 4)
    kinds = common.layer_types(config, lambda number: (number + 1) % interval > 0, _LINEAR)
    return [replace(full, mixer=delta_net, rope=None) if k == _LINEAR else full for k in kinds]


def _moe(config: Config) -> MoeSpec:
    shared_size = config.size("shared_expert_intermediate_size", 512)
    return MoeSpec(
        expert=common.read_mlp(config, size=config.size("moe_intermediate_size", 512)),
        num_experts=config.size("num_experts"),
        top_k=config.size("num_experts_per_tok"),
        shared_expert=common.read_mlp(config, size=shared_size),
        shared_expert_gate=_SHARED_GATE,
    )


def _model(config: Config, layers: list[LayerSpec]) -> ModelSpec:
    # A quantizer's list of exceptions has these names, and is read before any tensor is.
    names = (
        replace(_NAMES, body="model.language_model.") if "text_config" in config.values else _NAMES
    )
    norm = NormSpec("rms_plus_one", config.number("rms_norm_eps", 1e-6))
    return common.read_model(config, layers, names=names, norm=norm)
