"""GPT-2."""

from jax_engine.models_flax.config import Config
from jax_engine.models_flax.context import NormSpec
from jax_engine.models_flax.families.common import read_attention, read_mlp, read_model
from jax_engine.models_flax.families.llama import LlamaLayer
from jax_engine.models_flax.names import Names
from jax_engine.models_flax.spec import LayerSpec, ModelSpec
from jax_engine.pallas_kernels.matmul.activations import ACTIVATIONS

_NAMES = Names(
    body="transformer.",
    embedding="wte",
    positions="wpe",
    final_norm="ln_f",
    layer="h.{}.",
    attention_norm="ln_1",
    attention="attn",
    qkv=("attn.c_attn",),
    attention_out="attn.c_proj",
    mlp_norm="ln_2",
    gate_up=("mlp.c_fc",),
    down="mlp.c_proj",
    transposed=True,
    unused=(r"\.attn\.(masked_)?bias$",),  # The causal mask.
)


def gpt2(config: Config) -> ModelSpec:
    config.refuse("scale_attn_by_inverse_layer_idx", "add_cross_attention")
    hidden = config.size("hidden_size", config.size("n_embd", 768))
    config = config.with_defaults(
        vocab_size=50_257,
        hidden_size=hidden,
        intermediate_size=config.size("n_inner", 4 * hidden),
        num_hidden_layers=config.size("n_layer", 12),
        num_attention_heads=config.size("n_head", 12),
        max_position_embeddings=config.size("n_positions", 1024),
        tie_word_embeddings=True,
    )
    attention = read_attention(
        config,
        num_kv_heads=config.size("num_attention_heads"),
        scale=None if config.flag("scale_attn_weights", True) else 1,
        qkv_bias=True,
        out_bias=True,
    )
    activation = config.choice("activation_function", ACTIVATIONS, "gelu_new")
    mlp = read_mlp(config, activation=activation, is_gated=False, bias=True)
    layer = LayerSpec(module=LlamaLayer, mixer=attention, mlp=mlp)
    norm = NormSpec("layer", config.number("layer_norm_epsilon", 1e-5))
    return read_model(config, [layer] * config.size("num_hidden_layers"), names=_NAMES, norm=norm)
