"""The rules for Flax's conventions, for Tunix's models and for MaxText's."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jax_engine.errors import ModelError
from jax_engine.models_flax.config import Config
from jax_engine.models_flax.rope import rope_settings
from jax_engine.weight_rule import WeightRule

_LAYER = "layers.{layer}."
_ATTENTION, _EXPERT = f"{_LAYER}self_attn.", f"{_LAYER}mlp.experts.{{expert}}."


def resolve(mapping: Iterable[WeightRule | str], config: Mapping[str, Any]) -> list[WeightRule]:
    known = {"flax": _flax, "tunix": _tunix, "maxtext": lambda: _maxtext(Config(config))}
    return [x for each in mapping for x in (known[each]() if isinstance(each, str) else [each])]


def _flax() -> Iterator[WeightRule]:
    """Modules have Hugging Face's names. A scan stacks the layers on the first axis."""
    rules = [
        WeightRule("{name}.o_proj.kernel", "{name}.o_proj.weight", "iio"),
        *(
            WeightRule(
                f"{{name}}.experts.{x}.kernel", f"{{name}}.experts.{{expert}}.{x}.weight", "eio"
            )
            for x in ("gate_proj", "up_proj", "down_proj")
        ),
        *(WeightRule("{name}.kernel", "{name}.weight", axes) for axes in ("io", "ioo")),
        *(WeightRule("{name}.bias", "{name}.bias", axes) for axes in ("o", "oo")),
        WeightRule("{name}.scale", "{name}.weight", "o"),
        WeightRule("{name}.embedding", "{name}.weight", "oi"),
    ]
    for rule in rules:
        source, target = f"layers.{rule.source}", f"{_LAYER}{rule.target}"
        yield WeightRule(source, target, "l" + rule.axes)
    yield from rules


def _tunix() -> Iterator[WeightRule]:
    """Llama 3, Qwen 2, Qwen 3 and Gemma 3."""
    yield WeightRule("embedder.input_embedding", "embed_tokens.weight", "oi")
    yield WeightRule("lm_head.w", "lm_head.weight", "io")
    yield from (WeightRule(f"final_norm.{x}", "norm.weight", "o") for x in ("w", "scale"))
    q, k, v = (f"{_ATTENTION}{x}_proj.weight" for x in "qkv")
    in_layer: dict[str, tuple[str | tuple[str, ...], str]] = {
        **{f"attn.{x}_proj.w": (f"{_ATTENTION}{x}_proj.weight", "ioo") for x in "qkv"},
        **{f"attn.{x}_bias": (f"{_ATTENTION}{x}_proj.bias", "o") for x in "qkv"},
        **{f"attn.{x}_norm.w": (f"{_ATTENTION}{x}_norm.weight", "o") for x in "qk"},
        "attn.o_proj.w": (f"{_ATTENTION}o_proj.weight", "iio"),
        "mlp.router.kernel": (f"{_LAYER}mlp.gate.weight", "io"),
        "mlp.{name}.kernel": (f"{_LAYER}mlp.{{name}}.weight", "io"),
        "mlp.{name}_proj": (f"{_EXPERT}{{name}}_proj.weight", "eio"),
        "{name}_layernorm.w": (f"{_LAYER}{{name}}_layernorm.weight", "o"),
        # Gemma's.
        "attn.q_einsum.w": (q, "oio"),
        "attn.kv_einsum.w": ((k, v), "soio"),
        "attn.qkv_einsum.w": ((q, k, v), "soio"),
        "attn.attn_vec_einsum.w": (f"{_ATTENTION}o_proj.weight", "iio"),
        "attn._query_norm.scale": (f"{_ATTENTION}q_norm.weight", "o"),
        "attn._key_norm.scale": (f"{_ATTENTION}k_norm.weight", "o"),
        "pre_attention_norm.scale": (f"{_LAYER}input_layernorm.weight", "o"),
        "post_attention_norm.scale": (f"{_LAYER}post_attention_layernorm.weight", "o"),
        "{name}_ffw_norm.scale": (f"{_LAYER}{{name}}_feedforward_layernorm.weight", "o"),
    }
    yield from (WeightRule(_LAYER + source, *rest) for source, rest in in_layer.items())


def _maxtext(config: Config) -> Iterator[WeightRule]:
    """Qwen 2, Qwen 3 and Llama 3.1. A scan stacks the layers on the second axis."""
    kind = config.text("model_type", "")
    is_llama = kind == "llama" and rope_settings(config).get("rope_type") == "llama3"
    if not (is_llama or kind in ("qwen2", "qwen3", "qwen3_moe")):
        raise ModelError(
            "the 'maxtext' mapping is for Qwen 2, Qwen 3 and Llama 3.1 to 3.3, and MaxText stores "
            f"other families' values in other ways: give WeightRules for this {kind}"
        )
    yield WeightRule("token_embedder.embedding", "embed_tokens.weight", "oi")
    yield WeightRule("decoder_norm.scale", "norm.weight", "o")
    yield WeightRule("logits_dense.kernel", "lm_head.weight", "io")
    in_layer = {
        "pre_self_attention_layer_norm.scale": (f"{_LAYER}input_layernorm.weight", "o"),
        "post_self_attention_layer_norm.scale": (f"{_LAYER}post_attention_layernorm.weight", "o"),
        "self_attention.out.kernel": (f"{_ATTENTION}o_proj.weight", "iio"),
        "moe_block.gate.kernel": (f"{_LAYER}mlp.gate.weight", "io"),
    }
    for own in ("query", "key", "value"):
        in_layer[f"self_attention.{own}.kernel"] = f"{_ATTENTION}{own[0]}_proj.weight", "ioo"
        in_layer[f"self_attention.{own}.bias"] = f"{_ATTENTION}{own[0]}_proj.bias", "oo"
        in_layer[f"self_attention.{own}_norm.scale"] = f"{_ATTENTION}{own[0]}_norm.weight", "o"
    for own, theirs in {"wi_0": "gate_proj", "wi_1": "up_proj", "wo": "down_proj"}.items():
        in_layer[f"mlp.{own}.kernel"] = f"{_LAYER}mlp.{theirs}.weight", "io"
        in_layer[f"moe_block.{own}"] = f"{_EXPERT}{theirs}.weight", "eio"
    transforms = {"self_attention.query.kernel": _llama_query, "self_attention.key.kernel": _halves}
    for source, (target, axes) in in_layer.items():
        rule = WeightRule(
            _LAYER + source, target, axes, transforms.get(source) if is_llama else None
        )
        yield rule
        yield replace(rule, source=f"layers.{source}", axes=f"{axes[0]}l{axes[1:]}")


def _halves(heads: Any) -> Any:  # [..., head_dim]
    """MaxText's Llama rotates neighbouring features, and Hugging Face's a head's two halves."""
    return heads.reshape(*heads.shape[:-1], -1, 2).swapaxes(-1, -2).reshape(heads.shape)


def _llama_query(heads: Any) -> Any:  # [..., head_dim]
    """MaxText has attention's scale in these weights."""
    scaled = heads.astype(np.float32) * np.float32(heads.shape[-1] ** 0.5)
    return _halves(scaled.astype(heads.dtype))
