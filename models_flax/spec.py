"""What the decoder needs to know about a model."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from jax_engine.models_flax.names import Names
from jax_engine.models_flax.pooling_types import POOLING_TYPES
from jax_engine.models_flax.rope import RopeSpec


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec:
    count: int
    chosen: int  # For each token.
    size: int
    normalizes: bool = True  # Whether the chosen experts' shares are scaled to sum to 1.


@dataclass(frozen=True, kw_only=True)
class LayerShape:
    """What layers must have in common to share a loop body."""

    num_kv_heads: int
    head_dim: int
    mlp_size: int  # 0 if there are only experts.
    experts: ExpertsSpec | None = None
    values_are_keys: bool = False
    borrows_kv: bool = False


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    shape: LayerShape
    rope: RopeSpec | None
    window: int | None = None
    kv_lender: int | None = None  # The earlier layer whose keys and values it borrows.


class Projection(NamedTuple):
    name: str
    outputs: int
    bias: bool = True
    activation: str | None = None


@dataclass(frozen=True, kw_only=True)
class PoolerSpec:
    """Hidden states are pooled, projected and then activated."""

    task: Literal["embed", "classify"]
    pooling: str  # One of POOLING_TYPES; or ALL or STEP, which keep tokens apart.
    projections: tuple[Projection, ...]
    activation: Literal["normalize", "sigmoid", "softmax"]
    activates: bool  # By default.
    step_tag_id: int | None = None
    label_tokens: tuple[str, ...] = ()  # The head's rows for these stand in for a classifier.
    padding_id: int | None = None  # LAST pooling passes over these at the end of a text.
    dimensions: int | None = None  # How many of an embedding's values are kept, by default.
    # Texts are prepared as sentence-transformers does it.
    prefix: str = ""
    lower_case: bool = False

    @property
    def sequence_pooling(self) -> str | None:
        return self.pooling if self.pooling in POOLING_TYPES else None


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    vocab_size: int
    hidden_size: int
    num_heads: int
    layers: tuple[LayerSpec, ...]
    max_positions: int
    tied_head: bool
    checkpoint_dtype: str
    names: Names = field(default_factory=Names)
    pooler: PoolerSpec | None = None  # None generates.
    default_length: int | None = None  # If the model is meant for fewer than max_positions.

    is_causal: bool = True  # If not, it attends both ways, and so takes each text in one step.
    is_encoder: bool = False  # BERT's kind, which has its norms after the residual sums.
    token_types: int = 0
    position_pad: int | None = None  # RoBERTa's positions count on from its padding id.

    norm: Literal["rms", "rms_plus_one", "layer"] = "rms"
    norm_eps: float
    activation: str
    gated_mlp: bool = True
    qkv_bias: bool = False
    attention_out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    value_norm: bool = False
    attention_scale: float | None = None  # None is one over the root of the head size.
    attention_cap: float | None = None
    logit_cap: float | None = None
    embedding_scale: float = 1
    # Gemma 4 gives each layer an embedding of its own, and scales each layer's output.
    layer_input_size: int = 0
    scales_layers: bool = False

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    def kv_owner(self, number: int) -> int:
        """The layer that stores the keys and values that layer `number` attends to."""
        if self.is_encoder:  # No later step needs them, so each layer overwrites the last one's.
            return 0
        lender = self.layers[number].kv_lender
        return number if lender is None else lender

    @property
    def usual_length(self) -> int:
        return self.default_length or self.max_positions

    @property
    def rope_switch(self) -> int | None:
        """The length above which a sequence takes LongRoPE's long frequencies."""
        return next((layer.rope.switch for layer in self.layers if layer.rope), None)

    @property
    def input_sizes(self) -> set[int]:
        """Of the matrices in the layers."""
        sizes = {self.hidden_size, self.layer_input_size}
        for shape in {layer.shape for layer in self.layers}:
            sizes |= {self.num_heads * shape.head_dim, shape.mlp_size}
            sizes.add(shape.experts.size if shape.experts else 0)
        return sizes - {0}
