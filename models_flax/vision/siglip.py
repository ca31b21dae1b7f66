"""SigLIP, with SmolVLM's and Gemma 3's ways from its patches to tokens."""

import math
from dataclasses import replace
from typing import Any

import jax

from jax_engine.errors import ModelError
from jax_engine.models_flax.config import Config
from jax_engine.models_flax.context import BuildContext, NormSpec, Scope
from jax_engine.models_flax.families.llama import LlamaLayer
from jax_engine.models_flax.layers.attention import AttentionSpec
from jax_engine.models_flax.layers.basic import Linear, Norm, TokenTable
from jax_engine.models_flax.layers.mlp import MlpSpec
from jax_engine.models_flax.names import Names
from jax_engine.models_flax.params.sharding import Axis
from jax_engine.models_flax.spec import LayerSpec, ModelSpec, VisionSpec
from jax_engine.models_flax.vision.tower import Tower, encoder_of
from jax_engine.pallas_kernels.matmul.activations import ACTIVATIONS
from jax_engine.scheduler.images import ImageFormat


class Siglip(Tower):
    """A pre-norm encoder over a square of patches, with learned positions."""

    def __init__(self, spec: VisionSpec, context: BuildContext, scope: Scope) -> None:
        super().__init__(spec, context, scope)
        root, self.side = spec.modules[0], math.isqrt(spec.format.most_tokens) * spec.format.merge
        name, features = f"{root}.embeddings.patch_embedding", Axis(spec.patch_features)
        self.patches = Linear(scope, [name], [scope.hidden], features, bias=True)
        name = f"{root}.embeddings.position_embedding"
        self.positions = TokenTable(scope, name, self.side**2, spec.hidden_size)
        self.norm = Norm(scope, f"{root}.post_layernorm")

    def embed(self, pixels: jax.Array, coordinates: jax.Array) -> jax.Array:
        rows, columns = coordinates
        return self.patches(pixels) + self.positions.embed(rows * self.side + columns)

    def finish(self, x: jax.Array) -> jax.Array:
        return self.norm(x)


class SmolVlmTower(Siglip):
    """A token is a projection of its patches, side by side."""

    def __init__(self, spec: VisionSpec, context: BuildContext, scope: Scope) -> None:
        super().__init__(spec, context, scope)
        name, inputs = (
            "connector.modality_projection.proj",
            scope.hidden.scaled(spec.format.merge**2),
        )
        self.projection = Linear(scope, [name], [Axis(spec.output_size)], inputs)

    def project(self, x: jax.Array, level: int) -> jax.Array:
        return self.projection(x.reshape(len(x), -1))


class Gemma3Tower(Siglip):
    """A token is a projection of its patches' mean."""

    def __init__(self, spec: VisionSpec, context: BuildContext, scope: Scope) -> None:
        super().__init__(spec, context, scope)
        own = replace(scope, norm=scope.norm._replace(kind="rms_plus_one"), form="transposed")
        self.pooled_norm = Norm(own, "multi_modal_projector.mm_soft_emb_norm")
        name = "multi_modal_projector.mm_input_projection"
        self.projection = Linear(own, [name], [Axis(spec.output_size)], scope.hidden)

    def project(self, x: jax.Array, level: int) -> jax.Array:
        return self.projection(self.pooled_norm(x.mean(axis=1)))


class SmolVlmSpec(VisionSpec):
    """The settings of `SmolVlmTower`."""

    def build(self, context: BuildContext) -> Tower:
        return SmolVlmTower.build(self, context)


class Gemma3Spec(VisionSpec):
    """The settings of `Gemma3Tower`."""

    def build(self, context: BuildContext) -> Tower:
        return Gemma3Tower.build(self, context)


def smolvlm(outer: Config, text: ModelSpec, processor: Config) -> VisionSpec:
    config = Config(outer.section("vision_config"))
    config = config.with_defaults(hidden_size=1152, num_attention_heads=16, patch_size=32)
    own = {"processor": "Idefics3", "token_id": outer.size("image_token_id", 128_257)}
    modules = "vision_model", "connector"
    return SmolVlmSpec(**_fields(config, text, modules, outer.size("scale_factor", 2), own))


def gemma3(outer: Config, text: ModelSpec, processor: Config) -> VisionSpec:
    def token(name: str, default: int) -> int:
        return outer.size(f"{name}_token_id", outer.size(f"{name}_token_index", default))

    config = Config(outer.section("vision_config"))
    config = config.with_defaults(hidden_size=768, num_attention_heads=12, patch_size=16)
    side = config.size("image_size", 224) // config.size("patch_size")
    merge = side // math.isqrt(outer.size("mm_tokens_per_image", 256))
    own = {
        "processor": "Gemma3",
        "token_id": token("image", 262_144),
        "edge_ids": (token("boi", 255_999), token("eoi", 256_000)),
        "is_two_way": True,
    }
    return Gemma3Spec(
        **_fields(config, text, ("vision_tower", "multi_modal_projector"), merge, own)
    )


def _fields(
    config: Config, text: ModelSpec, modules: tuple[str, str], merge: int, own: dict[str, Any]
) -> dict[str, Any]:
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    patch = config.size("patch_size")
    if not merge or (side := config.size("image_size", 224) // patch) % merge:
        raise ModelError(
            "vision_config's image_size in config.json makes no whole number of tokens"
        )
    attention = AttentionSpec(
        num_heads=heads, num_kv_heads=heads, head_dim=hidden // heads, qkv_bias=True, out_bias=True
    )
    mlp = MlpSpec(
        size=config.size("intermediate_size", 3072),
        activation=config.choice("hidden_act", ACTIVATIONS, "gelu_pytorch_tanh"),
        is_gated=False,
        bias=True,
    )
    names = Names(
        body="",
        layer=modules[0] + ".encoder.layers.{}.",
        attention_norm="layer_norm1",
        attention_out="self_attn.out_proj",
        mlp_norm="layer_norm2",
        gate_up=("mlp.fc1",),
        down="mlp.fc2",
    )
    layer, depth = (
        LayerSpec(module=LlamaLayer, mixer=attention, mlp=mlp),
        config.size("num_hidden_layers", 12),
    )
    norm = NormSpec("layer", config.number("layer_norm_eps", 1e-6))
    return encoder_of(layer, depth, hidden, norm, names) | {
        "format": ImageFormat(
            patch_size=patch, merge=merge, most_tokens=(side // merge) ** 2, **own
        ),
        "modules": modules,
        "patch_features": 3 * patch**2,
        "output_size": text.hidden_size,
    }
