"""What a family's checkpoints call their modules. The defaults are Llama's."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class MtpNames:
    """The modules of a multi-token prediction head."""

    body: str | None  # None is the model's.
    layer: str
    # Within that body.
    embedding_norm: str
    hidden_norm: str
    projection: str
    final_norm: str


@dataclass(frozen=True, kw_only=True)
class Names:
    """The module names in a family's Hugging Face checkpoints."""

    head: str = "lm_head"
    body: str = "model."  # The loader finds the prefix that a checkpoint really has.

    # Within the body.
    embedding: str = "embed_tokens"
    positions: str | None = None  # A learned table, in place of RoPE.
    token_types: str | None = None
    embedding_norm: str | None = None
    final_norm: str | None = "norm"
    layer: str = "layers.{}."

    # Within a layer. Projections that the checkpoint fuses have one name.
    attention_norm: str = "input_layernorm"
    attention: str = "self_attn"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    attention_out: str = "self_attn.o_proj"
    mlp_norm: str = "post_attention_layernorm"
    gate_up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    down: str = "mlp.down_proj"
    router: str = "mlp.gate"
    expert: str = "mlp.experts.{}."
    expert_gate_up: tuple[str, ...] = ("gate_proj", "up_proj")
    expert_down: str = "down_proj"
    shared_expert: str = "mlp.shared_experts."

    transposed: bool = False  # The layers' dense matrices are stored [inputs, outputs].
    # As gpt-oss has its experts: in one tensor, transposed, with gate and up outputs in turn.
    interleaved_experts: bool = False
    dense: tuple[str, ...] = ()  # Modules, beside routers, too small or sensitive to quantize.
    unused: tuple[str, ...] = ()  # Patterns of tensors that have no effect on text.
    mtp: MtpNames | None = None

    def layer_prefix(self, number: int) -> str:
        return self.body + self.layer.format(number)
