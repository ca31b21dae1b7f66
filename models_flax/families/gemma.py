"""Gemma 2, 3 and 4: the text model, which may be part of a multimodal checkpoint."""

from dataclasses import replace
from typing import Any

from jax_engine.errors import ModelError
from jax_engine.models_flax.config import Config
from jax_engine.models_flax.families import common
from jax_engine.models_flax.families.common import FULL, SLIDING
from jax_engine.models_flax.mlp import ACTIVATIONS
from jax_engine.models_flax.names import Names
from jax_engine.models_flax.rope import read_rope
from jax_engine.models_flax.spec import ExpertsSpec, LayerSpec, ModelSpec

# A multimodal config leaves out whatever equals these.
_DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
_NAMES = Names(
    attention_out_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    mlp_out_norm="post_feedforward_layernorm",
    router="router.proj",
    expert="experts.{}.",
    unused=(
        r"(^|\.)((vision|audio)_tower|multi_modal_projector|embed_(vision|audio)|vision_embedder)\.",
    ),
)
_PER_LAYER = {"head_dim", "intermediate_size", "num_key_value_heads", "sliding_window"}


def gemma2(config: Config) -> ModelSpec:
    config = config.with_defaults(
        vocab_size=256_000,
        max_position_embeddings=8192,
        attn_logit_softcapping=50.0,
        final_logit_softcapping=30.0,
    ).with_defaults(**_DEFAULTS)
    layers = common.read_layers(config, lambda number: number % 2 == 0)
    return _model(config, layers, attention_cap=config.optional_number("attn_logit_softcapping"))


def gemma3(config: Config) -> ModelSpec:
    config = config.with_defaults(vocab_size=262_208, **_DEFAULTS)
    config.refuse("attn_logit_softcapping")
    period = config.size("sliding_window_pattern", config.size("_sliding_window_pattern", 6))
    older = {
        FULL: {"rope_theta": config.number("rope_theta", 1e6)},
        SLIDING: {"rope_theta": config.number("rope_local_base_freq", 1e4)},
    }
    kinds = common.layer_types(config, lambda number: (number + 1) % period > 0)
    by_kind = {kind: _layer(config, kind, older[kind]) for kind in set(kinds)}
    return _model(config, [by_kind[kind] for kind in kinds], qk_norm=True)


def gemma4(config: Config) -> ModelSpec:
    config = config.with_defaults(
        vocab_size=262_144,
        num_hidden_layers=30,
        sliding_window=512,
        hidden_size_per_layer_input=256,
        rope_parameters={
            FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
        },
    ).with_defaults(**_DEFAULTS)
    kinds = [*common.layer_types(config, lambda number: (number + 1) % 6 > 0)[:-1], FULL]
    first_borrower = len(kinds) - config.count("num_kv_shared_layers")
    lenders = {kind: number for number, kind in enumerate(kinds) if number < first_borrower}
    if set(kinds) - set(lenders):
        raise ModelError("num_kv_shared_layers in config.json leaves no layer to borrow keys from")
    experts = None
    if config.flag("enable_moe_block", False):
        count, chosen = config.size("num_experts"), config.size("top_k_experts")
        experts = ExpertsSpec(count=count, chosen=chosen, size=config.size("moe_intermediate_size"))

    layers = []
    for number, kind in enumerate(kinds):
        own = Config({**config.values, **_gemma4_overrides(config, number, kind)})
        layer, borrows = _layer(own, kind, {}), number >= first_borrower
        is_wide = borrows and config.flag("use_double_wide_mlp", False)
        shape = replace(
            layer.shape,
            mlp_size=layer.shape.mlp_size * (2 if is_wide else 1),
            experts=experts,
            values_are_keys=kind == FULL and config.flag("attention_k_eq_v", False),
            borrows_kv=borrows,
        )
        layers.append(replace(layer, shape=shape, kv_lender=lenders[kind] if borrows else None))
    # Some checkpoints store the key and value projections of layers that borrow.
    borrowers = "|".join(map(str, range(first_borrower, len(kinds))))
    spare = rf"layers\.({borrowers})\.self_attn\.[kv]_(proj|norm)\."
    return _model(
        config,
        layers,
        names=replace(_NAMES, unused=(*_NAMES.unused, spare)),
        norm="rms",
        qk_norm=True,
        value_norm=True,
        attention_scale=1,
        layer_input_size=config.count("hidden_size_per_layer_input"),
        scales_layers=True,
    )


def gemma4_unified(config: Config) -> ModelSpec:
    defaults = {"max_position_embeddings": 262_144, "sliding_window": 1024}
    return gemma4(config.with_defaults(hidden_size_per_layer_input=0, **defaults))


def _gemma4_overrides(config: Config, number: int, kind: str) -> dict[str, Any]:
    """The layers with no window have larger heads, and may have fewer."""
    if "per_layer_config" in config.values:
        sections = Config(config.section("per_layer_config"))
        keys = [
            key for key in sections.values if str(key).zfill(8) == f"{number:08}" or key == kind
        ]
        own = {name: value for key in keys for name, value in sections.section(key).items()}
        if others := own.keys() - _PER_LAYER:
            raise ModelError(f"{min(others)} in config.json's per_layer_config is not supported")
        return own
    if kind == SLIDING:
        return {}
    heads = config.size("num_key_value_heads")
    if config.flag("attention_k_eq_v", False):
        heads = config.size("num_global_key_value_heads", heads)
    return {"head_dim": config.size("global_head_dim", 512), "num_key_value_heads": heads}


def _layer(config: Config, kind: str, older_rope: dict[str, Any]) -> LayerSpec:
    settings = {**older_rope, **Config(config.section("rope_parameters")).section(kind)}
    if kind == FULL and (scaling := config.section("rope_scaling")):
        settings |= {"rope_type": scaling.get("type"), **scaling}
    shape = common.read_shape(config)
    rope = read_rope(settings, shape.head_dim, common.max_positions(config))
    return LayerSpec(shape=shape, rope=rope, window=common.window_of(config, kind))


def _model(config: Config, layers: list[LayerSpec], **differences: Any) -> ModelSpec:
    if config.values.get("use_bidirectional_attention") != "vision":
        config.refuse("use_bidirectional_attention")
    shared = {
        "names": _NAMES,
        "norm": "rms_plus_one",
        "activation": config.choice("hidden_activation", ACTIVATIONS, "gelu_pytorch_tanh"),
        "attention_scale": config.number("query_pre_attn_scalar", 256) ** -0.5,
        "logit_cap": config.optional_number("final_logit_softcapping"),
        "embedding_scale": config.size("hidden_size") ** 0.5,
        **common.attention_biases(config),
    }
    return common.read_model(config, layers, **shared | differences)
