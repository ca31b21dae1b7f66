"""Gemma 4's config. Its forward pass is in gemma4_layers.py."""

from dataclasses import replace
from typing import Any

from jax_engine.errors import ModelError
from jax_engine.models_flax.config import Config
from jax_engine.models_flax.families import common, gemma
from jax_engine.models_flax.families.common import FULL, SLIDING
from jax_engine.models_flax.families.gemma4_layers import (
    Gemma4Layer,
    Gemma4LayerSpec,
    LayerInputsSpec,
)
from jax_engine.models_flax.layers.mlp import MoeSpec
from jax_engine.models_flax.spec import LayerSpec, ModelSpec

_PER_LAYER = {"head_dim", "intermediate_size", "num_key_value_heads", "sliding_window"}


def gemma4(config: Config) -> ModelSpec:
    config = config.with_defaults(
        vocab_size=262_144,
        num_hidden_layers=30,
        sliding_window=512,
        hidden_size_per_layer_input=256,
        rope_parameters={
            FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
        },
    ).with_defaults(**gemma.DEFAULTS)
    kinds = [*common.layer_types(config, lambda number: (number + 1) % 6 > 0)[:-1], FULL]
    first_borrower = len(kinds) - config.count("num_kv_shared_layers")
    lenders = {kind: number for number, kind in enumerate(kinds) if number < first_borrower}
    if set(kinds) - set(lenders):
        raise ModelError("num_kv_shared_layers in config.json leaves no layer to borrow keys from")
    layers = [
        _layer(config, number, kind, lenders[kind] if number >= first_borrower else None)
        for number, kind in enumerate(kinds)
    ]
    # Some checkpoints store the key and value projections of layers that borrow.
    borrowers = "|".join(map(str, range(first_borrower, len(kinds))))
    spare = rf"layers\.({borrowers})\.self_attn\.[kv]_(proj|norm)\."
    names = replace(gemma.NAMES, unused=(*gemma.NAMES.unused, spare))
    spec = gemma.read_model(config, layers, names=names)
    size = config.count("hidden_size_per_layer_input")
    inputs = LayerInputsSpec(size=size, num_layers=len(layers), vocab_size=spec.vocab_size)
    return replace(spec, norm=spec.norm._replace(kind="rms"), layer_inputs=inputs if size else None)


def gemma4_unified(config: Config) -> ModelSpec:
    defaults = {"max_position_embeddings": 262_144, "sliding_window": 1024}
    return gemma4(config.with_defaults(hidden_size_per_layer_input=0, **defaults))


def _layer(config: Config, number: int, kind: str, lender: int | None) -> LayerSpec:
    config = Config({**config.values, **_overrides(config, number, kind)})
    attention = gemma.read_attention(
        config,
        scale=1,
        qk_norm=True,
        value_norm=True,
        values_are_keys=kind == FULL and config.flag("attention_k_eq_v", False),
        borrows_kv=lender is not None,
    )
    mlp, experts = gemma.read_mlp(config), None
    if config.flag("enable_moe_block", False):
        experts = MoeSpec(
            expert=replace(mlp, size=config.size("moe_intermediate_size")),
            num_experts=config.size("num_experts"),
            top_k=config.size("top_k_experts"),
        )
    is_wide = attention.borrows_kv and config.flag("use_double_wide_mlp", False)
    return Gemma4LayerSpec(
        module=Gemma4Layer,
        mixer=attention,
        mlp=replace(mlp, size=2 * mlp.size) if is_wide else mlp,
        experts=experts,
        input_size=config.count("hidden_size_per_layer_input"),
        rope=gemma.rope_of(config, kind, attention.head_dim),
        window=common.window_of(config, kind),
        kv_layer=lender,
    )


def _overrides(config: Config, number: int, kind: str) -> dict[str, Any]:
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
