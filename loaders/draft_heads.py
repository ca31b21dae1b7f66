"""The tensors of MTP and EAGLE-3 heads."""

import dataclasses

import numpy as np

from jax_engine.errors import ModelError
from jax_engine.loaders.containers.tensors import Tensor, Tensors
from jax_engine.models_flax.drafters.eagle3 import HEAD_ROWS, Eagle3Spec
from jax_engine.models_flax.drafters.mtp import MtpSpec
from jax_engine.models_flax.spec import ModelSpec


def prepare_head(spec: ModelSpec, tensors: Tensors) -> ModelSpec:
    """Brings a draft head's tensors into the form that its spec names. Others need nothing."""
    if isinstance(spec, MtpSpec) and spec.names.mtp is not None:
        if not any(f"{spec.names.mtp.hidden_norm}." in name for name in tensors.by_name):
            raise ModelError(
                "speculative_config's method is 'mtp', and the checkpoint has no multi-token "
                "prediction layer: fine-tunes and conversions often leave it out"
            )
    elif isinstance(spec, Eagle3Spec):
        tensors.by_name = {
            name.removeprefix("model.").replace("midlayer.", "layers.0."): tensor
            for name, tensor in tensors.by_name.items()
            if name != "t2d"  # d2t says the same.
        }
        if spec.draft_vocab_size != spec.vocab_size:
            tensors.add(HEAD_ROWS, _head_rows(spec, tensors))
        tensors.by_name.pop("d2t", None)
        has_embedding = spec.has_embedding or "embed_tokens.weight" in tensors
        return dataclasses.replace(spec, has_embedding=has_embedding)
    return spec


def _head_rows(spec: Eagle3Spec, tensors: Tensors) -> Tensor:
    offsets = tensors.take("d2t", (spec.draft_vocab_size,), dtypes=["int64", "int32"])
    own = np.arange(spec.draft_vocab_size)
    if not np.isin(ids := own + offsets[()], range(spec.vocab_size)).all():
        raise ModelError("the drafter's d2t points outside the model's vocabulary")
    rows = np.full(spec.vocab_size, -1, np.float32)
    rows[ids] = own
    return Tensor(rows.shape, "float32", offsets.file, rows.__getitem__)
