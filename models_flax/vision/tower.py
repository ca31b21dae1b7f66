"""What every vision tower does."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jax_engine.models_flax.backbone import Backbone
from jax_engine.models_flax.context import BuildContext, ModelInputs, NormSpec, Scope
from jax_engine.models_flax.names import Names
from jax_engine.models_flax.params.weights import bind
from jax_engine.models_flax.rope import RopeSpec, read_rope
from jax_engine.models_flax.spec import LayerSpec, ModelSpec, VisionSpec
from jax_engine.pallas_kernels.attention.interface import AttentionMetadata
from jax_engine.pallas_kernels.numerics import ceil_div


def encoder_of(
    layer: LayerSpec, depth: int, hidden: int, norm: NormSpec, names: Names
) -> dict[str, Any]:
    """The fields of `ModelSpec`. Each layer overwrites the keys and values of the one before."""
    layer = replace(layer, mixer=replace(layer.mixer, is_causal=False), kv_layer=0)
    sizes: dict[str, Any] = {"vocab_size": 0, "max_positions": 0, "checkpoint_dtype": ""}
    spec = ModelSpec(
        hidden_size=hidden, layers=(layer,) * depth, tied_head=True, norm=norm, names=names, **sizes
    )
    return vars(spec)


def axial_rope(theta: float, head_dim: int, axes: tuple[int, int]) -> RopeSpec:
    """Half of the pairs follow each axis. 0 is a patch's row, and 1 its column."""
    own = read_rope({"rope_theta": theta}, head_dim // 2, 1).frequencies
    return RopeSpec(2 * own, axes=tuple(axis for axis in axes for _ in own))


class Tower(Backbone):
    """Attention is the paged kernel's, over pages that last only as long as the call."""

    spec: VisionSpec

    def __init__(self, spec: VisionSpec, context: BuildContext, scope: Scope) -> None:
        super().__init__(spec, context)
        self.page_size = context.attention.page_size

    @classmethod
    def build(cls, spec: VisionSpec, context: BuildContext) -> Self:
        plain = {
            "offloaded_layers": 0,
            "lora": None,
            "attention": replace(context.attention, codes=None),
        }
        context = replace(context, **plain)  # type: ignore[arg-type]
        tower = cls(spec, context, spec.scope(context, spec.names.body))
        return jax.tree.map(lambda param: replace(param, role="tower"), tower)

    def embed(
        self,
        pixels: jax.Array,  # [patches, features]
        coordinates: jax.Array,  # [2, patches]
    ) -> jax.Array:  # [patches, hidden]
        raise NotImplementedError

    def project(self, x: jax.Array, level: int) -> jax.Array:
        """[tokens, merge ** 2, hidden] -> [tokens, output_size]. Levels above 0 are deepstack's."""
        raise NotImplementedError

    def finish(self, x: jax.Array) -> jax.Array:  # [patches, hidden]
        return x

    def __call__(
        self,
        patches: jax.Array,  # [patches, features] uint8
        coordinates: jax.Array,  # [patches, 2], zero for padding
        normalization: jax.Array,  # [2, 3]
        count: jax.Array,  # []: of patches
    ) -> jax.Array:  # [tokens, 1 + deepstack, output_size]
        spec, size, group = self.spec, len(patches), self.spec.format.merge**2
        spread: Callable[..., np.ndarray] = np.tile if spec.channels_last else np.repeat
        factor, offset = normalization[:, None, spread(np.arange(3), spec.patch_features // 3)]
        by_patch, by_token = bind(self, 0, count), bind(self, 0, count // group)
        x = by_patch.embed(patches.astype(jnp.float32) * factor + offset, coordinates.T)

        pages, [array] = ceil_div(size, self.page_size), self.cache_layout.arrays
        shape = 1, pages, array.format.kv_heads
        cache = tuple(jnp.zeros((*shape, *x.shape), x.dtype) for x in array.format.arrays)
        table, zeros = jnp.arange(pages)[None], jnp.zeros(size, jnp.int32)
        metadata = AttentionMetadata(
            num_seqs=jnp.minimum(count, 1),
            query_starts=jnp.stack([0 * count, count]),
            kv_lens=count[None],
            page_table=table,
            token_seqs=zeros,
            positions=jnp.arange(size),
        )
        inputs = ModelInputs(zeros, {}, metadata, (table,), coordinates.T)
        taps = tuple(number + 1 for number in spec.deepstack if number + 1 < len(spec.layers))
        out = self.run_layers(x, inputs, (cache,), taps=taps)
        inner = [] if out.taps is None else list(out.taps)
        levels = [by_patch.finish(out.hidden), *inner, out.hidden][: 1 + len(spec.deepstack)]
        groups = (each.reshape(size // group, group, -1) for each in levels)
        return jnp.stack([by_token.project(x, level) for level, x in enumerate(groups)], axis=1)
