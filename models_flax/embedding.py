"""From token ids to the first layer's input."""

import jax
import jax.numpy as jnp
from flax import nnx

from jax_engine.models_flax.blocks import TokenTable
from jax_engine.models_flax.parts import Parts
from jax_engine.pallas_kernels.attention.interface import RaggedLayout


class Embedding(nnx.Module):
    def __init__(self, parts: Parts) -> None:
        spec, names = parts.spec, parts.spec.names

        def table(name: str | None, rows: int) -> TokenTable | None:
            if name is None:
                return nnx.data(None)
            return TokenTable(parts, names.body + name, rows, spec.hidden_size)

        self.scale, self.pad = spec.embedding_scale, spec.position_pad
        self.tokens = TokenTable(
            parts, names.body + names.embedding, spec.vocab_size, spec.hidden_size
        )
        first_position = 0 if self.pad is None else self.pad + 1
        self.positions = table(names.positions, first_position + spec.max_positions)
        self.types = table(names.token_types, spec.token_types)

    def __call__(
        self,
        tokens: jax.Array,  # [tokens]
        types: jax.Array,  # [tokens]
        layout: RaggedLayout,
    ) -> jax.Array:  # [tokens, hidden]
        x = self.tokens.embed(tokens) * self.scale
        if self.types is not None:
            x += self.types.embed(jnp.minimum(types, self.types.rows - 1))
        if self.positions is not None:
            x += self.positions.embed(self._positions(tokens, layout))
        return x

    def _positions(self, tokens: jax.Array, layout: RaggedLayout) -> jax.Array:
        if self.pad is None:
            return layout.positions
        # RoBERTa counts on from its padding id, and skips that token wherever it is in a text.
        counts = tokens != self.pad
        totals = jnp.cumsum(counts)
        before = (totals - counts)[layout.query_starts[layout.token_seqs]]
        return self.pad + (totals - before) * counts
