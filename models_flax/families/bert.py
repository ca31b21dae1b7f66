"""BERT, RoBERTa, XLM-RoBERTa and DistilBERT."""

from dataclasses import replace

import jax

from jax_engine.models_flax.config import Config
from jax_engine.models_flax.context import LayerContext, NormSpec
from jax_engine.models_flax.families.common import read_attention, read_mlp, read_model
from jax_engine.models_flax.layers.embedding import EmbeddingSpec
from jax_engine.models_flax.layers.heads import Classifier, Projection
from jax_engine.models_flax.names import Names
from jax_engine.models_flax.spec import Layer, LayerSpec, ModelSpec
from jax_engine.pallas_kernels.attention.interface import KVCache
from jax_engine.pallas_kernels.matmul.activations import ACTIVATIONS

_NAMES = Names(
    body="",
    embedding="embeddings.word_embeddings",
    positions="embeddings.position_embeddings",
    token_types="embeddings.token_type_embeddings",
    embedding_norm="embeddings.LayerNorm",
    final_norm=None,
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


class BertLayer(Layer):
    """A post-norm encoder layer: each norm follows a residual sum."""

    def __call__(
        self, x: jax.Array, kv_cache: KVCache, context: LayerContext
    ) -> tuple[jax.Array, KVCache]:
        attended, kv_cache = self.attention(x, kv_cache, context)
        x = self.attention_norm(x + attended)
        return self.mlp_norm(x + self.mlp(x, context)), kv_cache


def bert(config: Config) -> ModelSpec:
    config.refuse("is_decoder", "is_causal", "add_cross_attention")
    config.choice("position_embedding_type", ["absolute"], "absolute")
    config = config.with_defaults(hidden_act="gelu", max_position_embeddings=512)
    heads = config.size("num_attention_heads")
    layer = LayerSpec(
        module=BertLayer,
        mixer=read_attention(
            config, num_kv_heads=heads, is_causal=False, qkv_bias=True, out_bias=True
        ),
        mlp=read_mlp(config, is_gated=False, bias=True),
        kv_layer=0,  # No later step needs keys and values, so each layer overwrites the last one's.
    )
    return read_model(
        config,
        [layer] * config.size("num_hidden_layers"),
        names=_NAMES,
        classifier=Classifier(
            Projection("pooler.dense", config.size("hidden_size"), activation="tanh")
        ),
        embedding=EmbeddingSpec(token_types=config.size("type_vocab_size", 2)),
        norm=NormSpec("layer", config.number("layer_norm_eps", 1e-12)),
    )


def roberta(config: Config) -> ModelSpec:
    spec, pad = bert(config), config.count("pad_token_id", 1)
    dense = Projection("classifier.dense", spec.hidden_size, activation="tanh")
    return replace(
        spec,
        max_positions=spec.max_positions - pad - 1,
        embedding=replace(spec.embedding, position_pad=pad),
        classifier=Classifier(dense, "classifier.out_proj"),
    )


def distilbert(config: Config) -> ModelSpec:
    usual = {
        "hidden_size": config.size("dim", 768),
        "intermediate_size": config.size("hidden_dim", 3072),
        "num_hidden_layers": config.size("n_layers", 6),
        "num_attention_heads": config.size("n_heads", 12),
        "hidden_act": config.choice("activation", ACTIVATIONS, "gelu"),
        "layer_norm_eps": 1e-12,
    }
    spec = bert(Config({**config.values, **usual}))
    names = replace(
        spec.names,
        token_types=None,
        layer="transformer.layer.{}.",
        attention_norm="sa_layer_norm",
        attention="attention",
        qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        attention_out="attention.out_lin",
        mlp_norm="output_layer_norm",
        gate_up=("ffn.lin1",),
        down="ffn.lin2",
        unused=(*spec.names.unused, r"^vocab_(transform|layer_norm|projector)\."),
    )
    dense = Projection("pre_classifier", spec.hidden_size, activation="relu")
    return replace(spec, names=names, embedding=EmbeddingSpec(), classifier=Classifier(dense))
