"""EAGLE-3: one Llama layer over three of the target's hidden states, with a smaller vocabulary."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jax_engine.errors import ModelError
from jax_engine.models_flax.config import Config
from jax_engine.models_flax.context import BuildContext, LayerContext, ModelInputs, Scope
from jax_engine.models_flax.decoder import Decoder
from jax_engine.models_flax.drafters.base import Drafter
from jax_engine.models_flax.families import common
from jax_engine.models_flax.families.llama import layer_with_biases
from jax_engine.models_flax.layers.basic import Linear, Norm, TokenTable
from jax_engine.models_flax.names import Names
from jax_engine.models_flax.params.sharding import Axis
from jax_engine.models_flax.params.weights import Vector, bind
from jax_engine.models_flax.spec import DrafterSpec, Layer, LayerSpec, ModelSpec
from jax_engine.pallas_kernels.attention.interface import KVCache

HEAD_ROWS = "head_rows"  # For each of the target's tokens, its row of the drafter's head or -1.
_TAPS = "eagle_aux_hidden_state_layer_ids"
_UNLIKELY = -1e9  # The sampler takes an infinite logit for a fault.


@dataclass(frozen=True, kw_only=True)
class Eagle3LayerSpec(LayerSpec):
    """The settings of `Eagle3Layer`."""

    norm_before_residual: bool


@dataclass(frozen=True, kw_only=True)
class Eagle3Spec(DrafterSpec):
    """The settings of `Eagle3`."""

    draft_vocab_size: int
    target_hidden_size: int
    has_embedding: bool  # Or else it uses the target's. Its tensors have the last word.

    def build(self, context: BuildContext) -> "Eagle3":
        return Eagle3(self, context)


def is_eagle3(values: Mapping[str, Any]) -> bool:
    return "draft_vocab_size" in values or values.get("speculators_model_type") == "eagle3"


def read_eagle3(values: Mapping[str, Any], target: ModelSpec) -> Eagle3Spec:
    """Takes the config of the authors' checkpoints, or that of the speculators library."""
    outer, file = Config(values), "the drafter's config.json"
    config = Config(
        {**values, **outer.section("eagle_config"), **outer.section("transformer_layer_config")},
        file,
    )
    config.choice("num_hidden_layers", [1], 1)
    config.choice("use_aux_hidden_state", [True], True)
    config.refuse("norm_before_fc", "fc_norm")
    hidden, count = config.size("hidden_size"), len(target.layers)
    if (size := config.size("target_hidden_size", hidden)) != target.hidden_size:
        raise ModelError(
            f"the drafter is for a model of hidden size {size}, and this one has "
            f"{target.hidden_size}: check that it was trained on this model"
        )
    taps = config.items(_TAPS, int) or [2, count // 2, count - 3]
    if not all(0 <= each < count for each in taps):
        raise ModelError(f"the drafter reads layers {taps} ({_TAPS}), and the model has {count}")
    layer = Eagle3LayerSpec(
        **vars(replace(layer_with_biases(config, input_size=2 * hidden), module=Eagle3Layer)),
        norm_before_residual=config.flag("norm_before_residual", False),
    )
    spec = common.read_model(config, [layer], names=Names(body=""), tied_head=False)
    return Eagle3Spec(
        **vars(spec),
        taps=tuple(taps),
        draft_vocab_size=config.size("draft_vocab_size", spec.vocab_size),
        target_hidden_size=size,
        has_embedding=hidden != size,
    )


class Eagle3Layer(Layer):
    """Its attention reads the token's embedding beside the hidden state."""

    def __init__(self, scope: Scope, spec: Eagle3LayerSpec) -> None:
        super().__init__(scope, spec)
        self.hidden_norm = Norm(scope, "hidden_norm")
        self.norm_before_residual = spec.norm_before_residual

    def __call__(
        self, x: jax.Array, kv_cache: KVCache, context: LayerContext
    ) -> tuple[jax.Array, KVCache]:
        assert context.layer_input is not None
        normed = self.hidden_norm(x)
        pair = jnp.concatenate([self.attention_norm(context.layer_input), normed], axis=1)
        attended, kv_cache = self.attention(pair, kv_cache, context)
        x = (normed if self.norm_before_residual else x) + attended
        return x + self.mlp(self.mlp_norm(x), context), kv_cache


class Eagle3(Drafter):
    """Its hidden states pass on without the final norm, which only its head sees."""

    def __init__(self, spec: Eagle3Spec, context: BuildContext) -> None:
        super().__init__(spec, context)
        root, body, names = spec.scope(context), spec.scope(context, spec.names.body), spec.names
        tapped = Axis(len(spec.taps) * spec.target_hidden_size)
        self.projection = Linear(body, ["fc"], [body.hidden], tapped)
        self.norm = Norm(body, "norm")
        self.head = TokenTable(root, names.head, spec.draft_vocab_size, spec.hidden_size)
        table = rows = None
        if spec.has_embedding:
            table = TokenTable(body, names.embedding, spec.vocab_size, spec.hidden_size)
        if spec.draft_vocab_size != spec.vocab_size:
            rows = Vector(body.source(HEAD_ROWS, Axis(spec.vocab_size)))
        self.embedding, self.head_rows = nnx.data(table), nnx.data(rows)

    def from_target(self, given: jax.Array, count: jax.Array) -> jax.Array:
        return bind(self.projection, 0, count)(jnp.concatenate(list(given), axis=1))

    def draft(
        self,
        target: Decoder,
        inputs: ModelInputs,
        previous: jax.Array | None,
        kv_caches: tuple[KVCache, ...],
    ) -> tuple[jax.Array, tuple[KVCache, ...]]:
        assert previous is not None
        table = bind(self.embedding or target.embedding.tokens, 0, inputs.metadata.num_tokens)
        out = self.run_layers(previous, inputs, kv_caches, table.embed(inputs.token_ids)[:, None])
        return out.hidden, out.kv_caches

    def logits(self, target: Decoder, hidden: jax.Array, count: jax.Array) -> jax.Array:
        own = bind(self, 0, count)
        logits = own.head.logits(own.norm(hidden))
        if own.head_rows is None:
            return logits
        rows = own.head_rows().astype(jnp.int32)
        return jnp.where(rows < 0, _UNLIKELY, logits[:, rows[0]])
