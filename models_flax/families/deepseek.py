"""The families with DeepSeek-V3's experts: itself, Kimi K2, GLM-4 MoE and GLM-4's lite model."""

import math
from dataclasses import replace

from jax_engine.errors import ModelError
from jax_engine.models_flax.config import Config
from jax_engine.models_flax.families import common
from jax_engine.models_flax.families.llama import LlamaLayer, llama_layer
from jax_engine.models_flax.layers.latent_attention import KV_UP, LatentAttentionSpec
from jax_engine.models_flax.layers.moe import GroupedRouting, MoeSpec
from jax_engine.models_flax.names import MtpNames, Names
from jax_engine.models_flax.rope import read_rope, rope_settings
from jax_engine.models_flax.spec import LayerSpec, ModelSpec


def deepseek_v3(config: Config) -> ModelSpec:
    config = config.with_defaults(
        max_position_embeddings=4096,
        q_lora_rank=1536,
        qk_nope_head_dim=128,
        v_head_dim=128,
        moe_intermediate_size=2048,
        n_routed_experts=256,
        num_experts_per_tok=8,
        n_group=8,
        topk_group=4,
        routed_scaling_factor=2.5,
    )
    return _model(config, _latent_layer(config), _after_dense(config, 3))


def glm4_moe_lite(config: Config) -> ModelSpec:
    config = config.with_defaults(
        max_position_embeddings=202_752,
        rms_norm_eps=1e-5,
        q_lora_rank=768,
        qk_nope_head_dim=192,
        v_head_dim=256,
        moe_intermediate_size=1536,
        n_routed_experts=64,
        num_experts_per_tok=4,
        routed_scaling_factor=1.8,
    )
    is_sparse = _after_dense(config, 1)
    if kinds := config.items("mlp_layer_types"):
        if len(kinds) != len(is_sparse) or not {"dense", "sparse"}.issuperset(kinds):
            raise ModelError(
                f"'mlp_layer_types' in config.json must list {len(is_sparse)} of dense and sparse"
            )
        is_sparse = [kind == "sparse" for kind in kinds]
    return _model(config, _latent_layer(config), is_sparse)


def glm4_moe(config: Config) -> ModelSpec:
    config = config.with_defaults(
        max_position_embeddings=131_072,
        rms_norm_eps=1e-5,
        num_key_value_heads=8,
        partial_rotary_factor=0.5,
        moe_intermediate_size=1408,
        n_routed_experts=128,
        num_experts_per_tok=8,
    )
    layer = llama_layer(
        config,
        partial_rope=True,
        qkv_bias=config.flag("attention_bias", False),
        qk_norm=config.flag("use_qk_norm", False),
    )
    return _model(config, layer, _after_dense(config, 1))


def _after_dense(config: Config, default: int) -> list[bool]:
    first = config.count("first_k_dense_replace", default)
    return [number >= first for number in range(config.size("num_hidden_layers"))]


def _latent_layer(config: Config) -> LayerSpec:
    nope_dim, rope_dim = config.size("qk_nope_head_dim"), config.size("qk_rope_head_dim", 64)
    settings, scale = Config(rope_settings(config)), (nope_dim + rope_dim) ** -0.5
    strength = settings.optional_number("mscale_all_dim")
    if strength and settings.text("rope_type", "default") != "default":
        scale *= (1 + 0.1 * strength * math.log(max(settings.number("factor"), 1))) ** 2
    attention = LatentAttentionSpec(
        num_heads=config.size("num_attention_heads"),
        query_rank=config.count("q_lora_rank") or None,
        latent_dim=config.size("kv_lora_rank", 512),
        nope_dim=nope_dim,
        rope_dim=rope_dim,
        value_dim=config.size("v_head_dim"),
        scale=scale,
        rope_interleave=config.flag("rope_interleave", True),
        bias=config.flag("attention_bias", False),
    )
    rope = read_rope(settings.values, rope_dim, common.max_positions(config))
    return LayerSpec(module=LlamaLayer, mixer=attention, mlp=common.read_mlp(config), rope=rope)


def _model(config: Config, dense: LayerSpec, is_sparse: list[bool]) -> ModelSpec:
    # The makers' own code reads these three.
    config.choice("scoring_func", ["sigmoid"], "sigmoid")
    config.choice("topk_method", ["noaux_tc"], "noaux_tc")
    config.choice("moe_layer_freq", [1], 1)
    expert = common.read_mlp(config, size=config.size("moe_intermediate_size"))
    shared_size = expert.size * config.count("n_shared_experts", 1)
    moe = MoeSpec(
        expert=expert,
        num_experts=config.size("num_local_experts", config.size("n_routed_experts")),
        top_k=config.size("num_experts_per_tok"),
        renormalizes=config.flag("norm_topk_prob", True),
        grouped=GroupedRouting(
            num_groups=config.size("n_group", 1),
            top_groups=config.size("topk_group", 1),
            scale=config.number("routed_scaling_factor", 1),
        ),
        shared_expert=replace(expert, size=shared_size) if shared_size else None,
    )
    # The layer after the last is for multi-token prediction. Kimi K2.5 has a vision tower.
    unused = rf"layers\.{len(is_sparse)}\.", r"(^|\.)(vision_tower|mm_projector)\."
    extra = f"layers.{len(is_sparse)}."
    mtp = MtpNames(
        body=None,
        layer=extra,
        embedding_norm=f"{extra}enorm",
        hidden_norm=f"{extra}hnorm",
        projection=f"{extra}eh_proj",
        final_norm=f"{extra}shared_head.norm",
    )
    layers = [replace(dense, mlp=moe) if each else dense for each in is_sparse]
    return common.read_model(config, layers, names=Names(dense=(KV_UP,), unused=unused, mtp=mtp))
