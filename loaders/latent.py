"""Cuts latent attention's kv_b_proj into the dense matrices that each head absorbs."""

import functools

import numpy as np

from jax_engine.loaders.checkpoint import StoredCheckpoint
from jax_engine.loaders.containers.tensors import Tensor, Tensors
from jax_engine.loaders.matrices import Matrix
from jax_engine.loaders.quantization.scheme import Scheme
from jax_engine.models_flax.layers.latent_attention import (
    HEAD_KEYS,
    HEAD_VALUES,
    KV_UP,
    LatentAttentionSpec,
)
from jax_engine.models_flax.spec import ModelSpec
from jax_engine.pallas_kernels.matmul.quantization import Quantization
from jax_engine.pallas_kernels.matmul.reference import weights_of


def split_heads(spec: ModelSpec, tensors: Tensors, scheme: Scheme | None, *, whole: bool) -> None:
    """Unless the tensors are of a `whole` model, a layer may be absent."""
    checkpoint = StoredCheckpoint(spec, tensors, scheme)
    for number, layer in enumerate(spec.layers):
        prefix, mixer = spec.names.layer_prefix(number), layer.mixer
        name, is_split = prefix + KV_UP, f"{prefix}{HEAD_KEYS.format(0)}.weight" in tensors
        if not isinstance(mixer, LatentAttentionSpec) or is_split:  # As `convert` stores it.
            continue
        layout, rows = checkpoint.layout(name), mixer.nope_dim + mixer.value_dim
        if not (whole or layout or f"{name}.weight" in tensors):
            continue
        matrix = checkpoint.matrix(name, (mixer.num_heads * rows, mixer.latent_dim), "plain")
        stored = next(each for own, each in tensors.by_name.items() if own.startswith(f"{name}."))
        read = functools.partial(_read, matrix, layout, mixer.latent_dim)
        dtype = "float32" if layout else stored.dtype
        for head in range(mixer.num_heads):
            keys = functools.partial(read, head * rows, True)
            values = functools.partial(read, head * rows + mixer.nope_dim, False)
            for own, shape, reader in (
                (HEAD_KEYS, (mixer.latent_dim, mixer.nope_dim), keys),
                (HEAD_VALUES, (mixer.value_dim, mixer.latent_dim), values),
            ):
                tensor = Tensor(shape, dtype, stored.file, reader)
                tensors.add(f"{prefix}{own.format(head)}.weight", tensor)


def _read(
    matrix: Matrix,
    layout: Quantization | None,
    inputs: int,
    first: int,
    is_transposed: bool,
    index: tuple[slice, ...],
) -> np.ndarray:
    rows, columns = index[::-1] if is_transposed else index
    part = matrix.read(slice(first + rows.start, first + rows.stop), slice(0, inputs))
    if not isinstance(part, np.ndarray):
        assert layout is not None
        part, order = weights_of(layout, part).astype(np.float32), matrix.order()
        part = part if order is None else part[:, np.argsort(order)]
    return part[:, columns].T if is_transposed else part[:, columns]
