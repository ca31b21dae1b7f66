"""What modules are built from, and what they are called with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import jax

from jax_engine.errors import ModelError
from jax_engine.models_flax.names import Names
from jax_engine.models_flax.params.sharding import AllReduce, Axis
from jax_engine.models_flax.params.specs import Form, Source
from jax_engine.models_flax.rope import Rotation
from jax_engine.pallas_kernels.attention.interface import AttentionKernel, AttentionMetadata
from jax_engine.pallas_kernels.delta_net.interface import DeltaNetKernel
from jax_engine.pallas_kernels.delta_net.xla import XlaDeltaNet
from jax_engine.pallas_kernels.matmul.interface import MatmulKernel
from jax_engine.pallas_kernels.matmul.quantization import Quantization

# How the matrix of a module, named as in the checkpoint, is quantized. None is dense.
Layouts = Callable[[str], Quantization | None]


class LoraConfig(NamedTuple):
    """The room for adapters."""

    slots: int
    rank: int


@dataclass(frozen=True, kw_only=True)
class BuildContext:
    """The engine's choices that shape a model: kernels, parallelism and placement."""

    tp_size: int
    dp_size: int = 1
    matmul: MatmulKernel
    attention: AttentionKernel  # Each layer sets its head size.
    delta_net: DeltaNetKernel = field(default_factory=XlaDeltaNet)
    layouts: Layouts = field(repr=False)
    offloaded_layers: int = 0  # The first ones keep their weights on the host.
    expert_parallel: bool = False  # Or else each device has a shard of every expert.
    hybrid_kv_cache: bool = False  # Whether sliding layers free the pages that they no longer see.
    all_reduce: AllReduce = field(default_factory=AllReduce)
    nests_loops: bool = True  # As in Platform.
    lora: LoraConfig | None = None

    @property
    def ep_size(self) -> int:
        """The devices that the experts are dealt out to. They span the replicas."""
        return self.dp_size * self.tp_size if self.expert_parallel else 1


class NormSpec(NamedTuple):
    """The kind of norm that a model has throughout."""

    kind: Literal["rms", "rms_plus_one", "layer", "layer_without_bias"]
    eps: float


@dataclass(frozen=True, kw_only=True)
class Scope:
    """What a module's constructor takes: the settings that all share, and its tensors' prefixes."""

    context: BuildContext
    names: Names
    hidden: Axis
    norm: NormSpec
    prefixes: tuple[str, ...]  # One for each layer, or expert, of the stack.
    kv_prefixes: tuple[str, ...] = ()  # Of the layers that store those layers' keys and values.
    form: Form = "plain"
    ep_size: int = 1
    lora: LoraConfig | None = None  # Only layers have slots, and not their experts.

    def source(self, name: str, *axes: Axis, stored: tuple[int, ...] = ()) -> Source:
        names = tuple(prefix + name for prefix in self.prefixes)
        return Source(names, axes, self.form, self.ep_size, stored)

    def for_experts(self, experts: Sequence[str], ep_size: int) -> "Scope":
        """For a stack that has these entries for each layer, dealt out to `ep_size` devices."""
        return replace(
            self,
            context=replace(self.context, matmul=self.context.matmul.for_experts()),
            prefixes=tuple(layer + expert for layer in self.prefixes for expert in experts),
            ep_size=ep_size,
            lora=None,
        )

    def layout(self, name: str) -> Quantization | None:
        first, *others = (prefix + name for prefix in self.prefixes)
        layout = self.context.layouts(first)
        for other in others:
            if self.context.layouts(other) != layout:
                raise ModelError(f"{first} and {other} must be quantized alike, and are not")
        return layout


class ImageInputs(NamedTuple):
    """What a step with images has for each token."""

    is_image: jax.Array  # [tokens]
    # [tokens, 1 + deepstack, hidden]: in place of the token's embedding, and then what is added
    # after each of the first layers.
    embeddings: jax.Array


class ModelInputs(NamedTuple):
    """The inputs of one forward pass."""

    token_ids: jax.Array  # [tokens]
    fields: dict[str, jax.Array]  # The model's batch fields, each [tokens].
    metadata: AttentionMetadata  # With the first of the page tables.
    page_tables: tuple[jax.Array, ...]  # Each [seqs, pages_per_seq].
    rope_positions: jax.Array | None = None  # [tokens] or [axes, tokens], if not the metadata's.
    images: ImageInputs | None = None
    num_read: jax.Array | None = None  # []: no one reads the final hidden states of later tokens


class LayerContext(NamedTuple):
    """What a layer takes beside its hidden states and KV cache."""

    layer_index: jax.Array  # []: in its stack
    fields: dict[str, jax.Array]
    metadata: AttentionMetadata
    rotation: Rotation | None
    window: jax.Array  # []
    cache_index: jax.Array  # []: in its KVCache
    layer_input: jax.Array | None  # [tokens, size]: its part of the spec's `layer_inputs`
