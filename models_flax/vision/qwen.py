"""The tower of Qwen3-VL and Qwen3.5, which takes an image at its own size."""

import itertools
import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx

from jax_engine.errors import ModelError
from jax_engine.models_flax.config import Config
from jax_engine.models_flax.context import BuildContext, NormSpec, Scope
from jax_engine.models_flax.families.llama import LlamaLayer
from jax_engine.models_flax.layers.attention import AttentionSpec
from jax_engine.models_flax.layers.basic import Linear, Norm, TokenTable
from jax_engine.models_flax.layers.mlp import MlpSpec
from jax_engine.models_flax.names import Names
from jax_engine.models_flax.params.sharding import Axis
from jax_engine.models_flax.rope import rope_settings
from jax_engine.models_flax.spec import LayerSpec, ModelSpec, VisionSpec
from jax_engine.models_flax.vision.tower import Tower, axial_rope, encoder_of
from jax_engine.pallas_kernels.matmul.activations import ACTIVATIONS
from jax_engine.scheduler.images import ImageFormat

_NAMES = Names(
    body="",
    layer="visual.blocks.{}.",
    attention_norm="norm1",
    qkv=("attn.qkv",),
    attention_out="attn.proj",
    mlp_norm="norm2",
    gate_up=("mlp.linear_fc1",),
    down="mlp.linear_fc2",
)


@dataclass(frozen=True, kw_only=True)
class QwenSpec(VisionSpec):
    """The settings of `QwenTower`."""

    table_side: int

    def build(self, context: BuildContext) -> Tower:
        return QwenTower.build(self, context)


class Merger(nnx.Module):
    """An MLP over a token's patches, side by side. Its norm is of each patch, or of them all."""

    def __init__(self, scope: Scope, spec: VisionSpec, name: str, *, norms_all: bool) -> None:
        joined = scope.hidden.scaled(spec.format.merge**2)
        inner, outputs = Axis.split(joined.size, scope.context.tp_size), Axis(spec.output_size)
        self.norm_size = joined.size if norms_all else spec.hidden_size
        self.norm = Norm(scope, f"{name}.norm", self.norm_size)
        self.up = Linear(scope, [f"{name}.linear_fc1"], [inner], joined, bias=True)
        self.down = Linear(scope, [f"{name}.linear_fc2"], [outputs], inner, bias=True)

    def __call__(self, x: jax.Array) -> jax.Array:  # [tokens, patches, hidden] -> [tokens, outputs]
        normed = self.norm(x.reshape(len(x), -1, self.norm_size))
        return self.down(ACTIVATIONS["gelu"](self.up(normed.reshape(len(x), -1))))


class QwenTower(Tower):
    """Its table of positions is stretched over the image, corner to corner."""

    def __init__(self, spec: QwenSpec, context: BuildContext, scope: Scope) -> None:
        super().__init__(spec, context, scope)
        self.side, features = spec.table_side, Axis(spec.patch_features)
        self.patches = Linear(
            scope, ["visual.patch_embed.proj"], [scope.hidden], features, bias=True
        )
        self.positions = TokenTable(scope, "visual.pos_embed", self.side**2, spec.hidden_size)
        names = (f"visual.deepstack_merger_list.{level}" for level in range(len(spec.deepstack)))
        self.mergers = nnx.List(
            [
                Merger(scope, spec, "visual.merger", norms_all=False),
                *(Merger(scope, spec, name, norms_all=True) for name in names),
            ]
        )

    def embed(self, pixels: jax.Array, coordinates: jax.Array) -> jax.Array:
        last = jnp.maximum(coordinates.max(axis=1, keepdims=True), 1)
        lower, rest = jnp.divmod(coordinates * (self.side - 1), last)
        corners = [(lower, 1 - rest / last), (jnp.minimum(lower + 1, self.side - 1), rest / last)]
        x = self.patches(pixels)
        for (rows, by_row), (columns, by_column) in itertools.product(corners, repeat=2):
            own = self.positions.embed(rows[0] * self.side + columns[1])
            x += own * (by_row[0] * by_column[1])[:, None]
        return x

    def project(self, x: jax.Array, level: int) -> jax.Array:
        return self.mergers[level](x)


def qwen3_vl(outer: Config, text: ModelSpec, processor: Config) -> VisionSpec:
    config = Config(outer.section("vision_config"))
    deepstack = config.with_defaults(deepstack_visual_indexes=[8, 16, 24])
    levels = deepstack.items("deepstack_visual_indexes", int)
    return _read(config, text, processor, outer.size("image_token_id", 151_655), tuple(levels))


def qwen3_5(outer: Config, text: ModelSpec, processor: Config) -> VisionSpec:
    config = Config(outer.section("vision_config"))
    return _read(config, text, processor, outer.size("image_token_id", 248_056), ())


def _read(
    config: Config, text: ModelSpec, processor: Config, token_id: int, deepstack: tuple[int, ...]
) -> VisionSpec:
    hidden, heads = config.size("hidden_size", 1152), config.size("num_heads", 16)
    patch, merge = config.size("patch_size", 16), config.size("spatial_merge_size", 2)
    depth, theta = config.size("depth", 27), Config(rope_settings(config)).number("rope_theta", 1e4)
    if [*deepstack] != [number for number in range(depth) if number in deepstack]:
        raise ModelError("deepstack_visual_indexes in config.json must be layers, in order")
    attention = AttentionSpec(
        num_heads=heads, num_kv_heads=heads, head_dim=hidden // heads, qkv_bias=True, out_bias=True
    )
    mlp = MlpSpec(
        size=config.size("intermediate_size", 4304),
        activation=config.choice("hidden_act", ACTIVATIONS, "gelu_pytorch_tanh"),
        is_gated=False,
        bias=True,
    )
    rope = axial_rope(theta, attention.head_dim, (0, 1))
    layer = LayerSpec(module=LlamaLayer, mixer=attention, mlp=mlp, rope=rope)
    sizes = Config(processor.section("size"), processor.file)
    pixels = processor.size("max_pixels", sizes.size("longest_edge", 1280 * 28**2))
    return QwenSpec(
        **encoder_of(layer, depth, hidden, NormSpec("layer", 1e-6), _NAMES),
        format=ImageFormat(
            processor="Qwen2VL",
            patch_size=patch,
            merge=merge,
            most_tokens=max(1, pixels // (patch * merge) ** 2),
            token_id=token_id,
            has_mrope=True,
        ),
        modules=("visual",),
        patch_features=3 * config.size("temporal_patch_size", 2) * patch**2,
        output_size=text.hidden_size,
        deepstack=deepstack,
        has_fixed_size=False,
        table_side=math.isqrt(config.size("num_position_embeddings", 2304)),
    )
