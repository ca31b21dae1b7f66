"""The encoders: BERT, RoBERTa and XLM-RoBERTa."""

from dataclasses import replace

from jax_engine.models_flax.config import Config
from jax_engine.models_flax.families.common import read_model, read_shape
from jax_engine.models_flax.names import Names
from jax_engine.models_flax.spec import LayerSpec, ModelSpec

_NAMES = Names(
    body="",
    embedding="embeddings.word_embeddings",
    positions="embeddings.position_embeddings",
    token_types="embeddings.token_type_embeddings",
    final_norm="embeddings.LayerNorm",
    layer="encoder.layer.{}.",
    attention_norm="attention.output.LayerNorm",
    attention="attention.self",
    qkv=("attention.self.query", "attention.self.key", "attention.self.value"),
    attention_out="attention.output.dense",
    mlp_norm="output.LayerNorm",
    gate_up=("intermediate.dense",),
    down="output.dense",
    unused=(r"embeddings\.(position|token_type)_ids$", r"(^|\.)cls\."),
)


def bert(config: Config) -> ModelSpec:
    config.refuse("is_decoder", "is_causal", "add_cross_attention")
    config.choice("position_embedding_type", ["absolute"], "absolute")
    config = config.with_defaults(hidden_act="gelu", max_position_embeddings=512)
    shape = read_shape(config, num_kv_heads=config.size("num_attention_heads"))
    return read_model(
        config,
        [LayerSpec(shape=shape, rope=None)] * config.size("num_hidden_layers"),
        names=_NAMES,
        is_causal=False,
        is_encoder=True,
        token_types=config.size("type_vocab_size", 2),
        norm="layer",
        norm_eps=config.number("layer_norm_eps", 1e-12),
        gated_mlp=False,
        qkv_bias=True,
        attention_out_bias=True,
        mlp_bias=True,
    )


def roberta(config: Config) -> ModelSpec:
    spec, pad = bert(config), config.count("pad_token_id", 1)
    return replace(spec, max_positions=spec.max_positions - pad - 1, position_pad=pad)
