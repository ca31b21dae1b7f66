"""The whole model: the embedding, the layers, and the head."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jax_engine.models_flax.backbone import Activations, Backbone
from jax_engine.models_flax.context import BuildContext, ModelInputs
from jax_engine.models_flax.layers.basic import Norm, TokenTable
from jax_engine.models_flax.layers.embedding import Embedding
from jax_engine.models_flax.layers.heads import LMHead, PoolerHead
from jax_engine.models_flax.params.weights import bind
from jax_engine.models_flax.spec import ModelSpec
from jax_engine.pallas_kernels.attention.interface import KVCache


class Decoder(Backbone):
    """A decoder or an encoder. It is built with a `ParamSpec` in place of each array."""

    def __init__(self, spec: ModelSpec, context: BuildContext) -> None:
        super().__init__(spec, context)
        root, body = spec.scope(context), spec.scope(context, spec.names.body)
        self.embedding = Embedding(body, spec.embedding, spec.vocab_size, spec.max_positions)
        self.layer_inputs = nnx.data(spec.layer_inputs.build(body) if spec.layer_inputs else None)
        self.embedding_norm, self.norm = (
            nnx.data(Norm(body, name) if name else None)
            for name in (spec.names.embedding_norm, spec.names.final_norm)
        )
        self.pooler = nnx.data(spec.pooler and PoolerHead(root, spec.pooler))
        table = None
        # A tied head that is quantized is a copy, because the embedding stays dense.
        if not spec.pooler and (not spec.tied_head or context.layouts(spec.names.head)):
            table = TokenTable(root, spec.names.head, spec.vocab_size, spec.hidden_size)
        self.head = nnx.data(table)
        drafter = None
        if spec.drafter is not None:
            own = replace(context, offloaded_layers=0, hybrid_kv_cache=False, lora=None)
            drafter = jax.tree.map(lambda x: replace(x, role="drafter"), spec.drafter.build(own))
            self.cache_layout = self.cache_layout.with_drafter(drafter.cache_layout)
        self.drafter: Any = nnx.data(drafter)
        self.tower: Any = nnx.data(spec.vision and spec.vision.build(context))

    @property
    def output_head(self) -> LMHead | PoolerHead:
        if isinstance(self.pooler, PoolerHead):
            return self.pooler
        return LMHead(
            self.head or self.embedding.tokens, self.spec.logit_scale, self.spec.logit_cap
        )

    def __call__(
        self,
        inputs: ModelInputs,
        kv_caches: tuple[KVCache, ...],
        *,
        trace_nans: bool = False,
        taps: tuple[int, ...] = (),
    ) -> Activations:
        unstacked = self.embedding, self.embedding_norm, self.layer_inputs, self.norm
        embedding, embedding_norm, layer_inputs, norm = bind(
            unstacked, 0, inputs.metadata.num_tokens
        )
        if (images := inputs.images) is not None and (vision := self.spec.vision) is not None:
            ids = jnp.where(images.is_image, vision.pad_id, inputs.token_ids)
            inputs = inputs._replace(token_ids=ids)
        x = embedding(inputs) if embedding_norm is None else embedding_norm(embedding(inputs))
        if images is not None:
            x = jnp.where(images.is_image[:, None], images.embeddings[:, 0], x)
        extra = None if layer_inputs is None else layer_inputs(inputs.token_ids, x)
        state = self.run_layers(x, inputs, kv_caches, extra, trace_nans=trace_nans, taps=taps)
        return state if norm is None else state._replace(hidden=norm(state.hidden))
