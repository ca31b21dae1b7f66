"""What the blocks are built from, and what they are called with."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax

from jax_engine.errors import ModelError
from jax_engine.models_flax.recipes import Form, Source
from jax_engine.models_flax.rope import Rotation
from jax_engine.models_flax.sharding import Axis, split_heads
from jax_engine.models_flax.spec import LayerShape, ModelSpec
from jax_engine.models_flax.weights import Rows
from jax_engine.pallas_kernels.attention.interface import AttentionKernel, RaggedLayout
from jax_engine.pallas_kernels.matmul.interface import MatmulKernel
from jax_engine.pallas_kernels.matmul.quantization import Quantization

# How the matrix of a module, named as in the checkpoint, is quantized. None is dense.
Layouts = Callable[[str], Quantization | None]


@dataclass(frozen=True, kw_only=True)
class Parts:
    spec: ModelSpec
    devices: int
    matmul: MatmulKernel
    attention: AttentionKernel  # Each layer sets its head size.
    layouts: Layouts = field(repr=False)
    offloaded_layers: int = 0  # The first ones keep their weights on the host.
    whole_experts: bool = False  # Or else each device has a part of every expert.
    reduce_dtype: str = "float32"  # In which devices send each other their partial sums.
    # XLA's GPU back end reads a layer's weights in place only if one loop's counter locates them.
    nests_loops: bool = True

    @property
    def hidden(self) -> Axis:
        return Axis(self.spec.hidden_size)

    def heads(self, shape: LayerShape) -> tuple[Axis, Axis]:
        """Of queries, and of keys and values."""
        return split_heads(self.spec.num_heads, shape.num_kv_heads, self.devices)

    def attention_for(self, shape: LayerShape) -> AttentionKernel:
        scale = self.spec.attention_scale or shape.head_dim**-0.5
        return replace(
            self.attention,
            head_dim=shape.head_dim,
            scale=scale,
            soft_cap=self.spec.attention_cap,
            causal=self.spec.is_causal,
        )


@dataclass(frozen=True)
class Scope:
    """Where the entries of a block's stacks are in the checkpoint."""

    parts: Parts
    prefixes: tuple[str, ...]
    form: Form = "plain"
    owners: int = 1  # As in Source.

    def source(self, name: str, *axes: Axis) -> Source:
        return Source(
            tuple(prefix + name for prefix in self.prefixes), axes, self.form, self.owners
        )

    def layout(self, name: str) -> Quantization | None:
        first, *others = (prefix + name for prefix in self.prefixes)
        layout = self.parts.layouts(first)
        for other in others:
            if self.parts.layouts(other) != layout:
                raise ModelError(f"{first} and {other} must be quantized alike, and are not")
        return layout


class Context(NamedTuple):
    """One layer's view of a step."""

    entry: jax.Array  # []: the layer's place in its stacks
    layout: RaggedLayout
    rotation: Rotation | None
    window: jax.Array  # []
    pool_layer: jax.Array  # []: where in its pool the layer's keys and values are
    layer_input: jax.Array | None  # [tokens, layer_input_size]

    @property
    def rows(self) -> Rows:
        return Rows.of_one(self.entry, self.layout.num_tokens)
