"""The settings that most families spell as Llama does."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from jax_engine.errors import ModelError
from jax_engine.models_flax.config import Config
from jax_engine.models_flax.context import NormSpec
from jax_engine.models_flax.layers.attention import AttentionSpec, PagedAttentionSpec
from jax_engine.models_flax.layers.mlp import MlpSpec
from jax_engine.models_flax.rope import RopeSpec, read_rope
from jax_engine.models_flax.spec import LayerSpec, ModelSpec
from jax_engine.pallas_kernels.matmul.activations import ACTIVATIONS

SLIDING, FULL = "sliding_attention", "full_attention"


def read_model(config: Config, layers: Sequence[LayerSpec], **differences: Any) -> ModelSpec:
    reach = max(layer.rope.reach if layer.rope else 0 for layer in layers)
    spec = ModelSpec(
        vocab_size=config.size("vocab_size"),
        hidden_size=config.size("hidden_size"),
        layers=tuple(layers),
        max_positions=max(max_positions(config), reach),
        tied_head=config.flag("tie_word_embeddings", False),
        checkpoint_dtype=config.text("dtype", config.text("torch_dtype", "float32")),
        norm=NormSpec("rms", config.number("rms_norm_eps", 1e-6)),
    )
    return replace(spec, **differences)


def read_attention(config: Config, **differences: Any) -> AttentionSpec:
    heads = config.size("num_attention_heads")
    usual: dict[str, Any] = {
        "num_kv_heads": config.size("num_key_value_heads", heads),
        "head_dim": config.size("head_dim", config.size("hidden_size") // heads),
    }
    return AttentionSpec(num_heads=heads, **usual | differences)


def read_mlp(config: Config, **differences: Any) -> MlpSpec:
    activation = config.choice("hidden_act", ACTIVATIONS, "silu")
    spec = MlpSpec(size=config.size("intermediate_size"), activation=activation)
    return replace(spec, **differences)


def with_windows(
    config: Config, layer: LayerSpec, is_sliding: Callable[[int], bool]
) -> list[LayerSpec]:
    """All the layers of a model in which they differ only in their window."""
    return [replace(layer, window=window_of(config, k)) for k in layer_types(config, is_sliding)]


def layer_types(config: Config, is_other: Callable[[int], bool], other: str = SLIDING) -> list[str]:
    """Those that config.json lists, or else full attention where `is_other` is false."""
    count = config.size("num_hidden_layers")
    kinds = config.items("layer_types") or [other if is_other(i) else FULL for i in range(count)]
    if len(kinds) != count or not {other, FULL}.issuperset(kinds):
        raise ModelError(f"'layer_types' in config.json must list {count} of {other} and {FULL}")
    return kinds


def rope_of(config: Config, kind: str, head_dim: int, **defaults: Any) -> RopeSpec:
    """Where each kind of layer has its own. An old file's scaling is of full attention."""
    settings = {**defaults, **Config(config.section("rope_parameters")).section(kind)}
    if kind == FULL and (scaling := config.section("rope_scaling")):
        settings |= {"rope_type": scaling.get("type"), **scaling}
    return read_rope(settings, head_dim, max_positions(config))


def bidirectional(layer: LayerSpec, reach: int | None) -> LayerSpec:
    """A token sees `reach` others on each side, or with None its whole text."""
    mixer = replace(layer.mixer, is_causal=False)
    if reach is None:
        return replace(layer, mixer=mixer, window=None)
    assert isinstance(mixer, PagedAttentionSpec)
    return replace(layer, mixer=replace(mixer, two_sided_window=True), window=reach + 1)


def window_of(config: Config, kind: str) -> int | None:
    return config.count("sliding_window") or None if kind == SLIDING else None


def max_positions(config: Config) -> int:
    return config.size("max_position_embeddings", 2048)


def attention_biases(config: Config) -> dict[str, Any]:
    has_bias = config.flag("attention_bias", False)
    return {"qkv_bias": has_bias, "out_bias": has_bias}
