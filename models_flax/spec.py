"""What the decoder needs to know about a model."""

from dataclasses import dataclass

from jax_engine.models_flax.rope import RopeSpec


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    vocab_size: int
    hidden_size: int
    mlp_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_positions: int
    norm_eps: float
    rope: RopeSpec
    tied_head: bool
    attention_bias: bool
    mlp_bias: bool
    checkpoint_dtype: str
