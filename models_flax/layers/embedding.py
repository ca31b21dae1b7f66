"""From token ids to the first layer's input."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from numpy.typing import ArrayLike

from jax_engine.models_flax.batch_fields import BatchField
from jax_engine.models_flax.context import ModelInputs, Scope
from jax_engine.models_flax.layers.basic import TokenTable
from jax_engine.scheduler.sequence import Chunk


class TokenTypes(BatchField):
    """BERT's token_type_ids: 1 in the second text of a pair, and otherwise 0."""

    name, per = "token_types", "token"

    def fill(self, chunk: Chunk) -> ArrayLike:
        second = chunk.seq.second_text
        return 0 if second is None else np.arange(chunk.start, chunk.end) >= second


@dataclass(frozen=True, kw_only=True)
class EmbeddingSpec:
    """The settings of `Embedding`. The names say which tables there are."""

    scale: float = 1
    token_types: int = 0
    position_pad: int | None = None  # RoBERTa's positions count on from its padding id.

    @property
    def batch_fields(self) -> tuple[BatchField, ...]:
        return (TokenTypes(),) if self.token_types else ()


class Embedding(nnx.Module):
    """The token embedding, plus those of token types and learned positions."""

    def __init__(self, scope: Scope, spec: EmbeddingSpec, vocab: int, max_positions: int) -> None:
        def table(name: str | None, rows: int) -> TokenTable | None:
            return nnx.data(TokenTable(scope, name, rows, scope.hidden.size) if name else None)

        self.spec = spec
        self.tokens = TokenTable(scope, scope.names.embedding, vocab, scope.hidden.size)
        first_position = 0 if spec.position_pad is None else spec.position_pad + 1
        self.positions = table(scope.names.positions, first_position + max_positions)
        self.types = table(scope.names.token_types, spec.token_types)

    def __call__(self, inputs: ModelInputs) -> jax.Array:  # [tokens, hidden]
        x = self.tokens.embed(inputs.token_ids) * self.spec.scale
        if self.types is not None:
            x += self.types.embed(jnp.minimum(inputs.fields[TokenTypes.name], self.types.rows - 1))
        if self.positions is not None:
            x += self.positions.embed(self._positions(inputs))
        return x

    def _positions(self, inputs: ModelInputs) -> jax.Array:
        pad, metadata = self.spec.position_pad, inputs.metadata
        if pad is None:
            return metadata.positions
        # RoBERTa skips its padding token wherever it is in a text.
        counts = inputs.token_ids != pad
        totals = jnp.cumsum(counts)
        before = (totals - counts)[metadata.query_starts[metadata.token_seqs]]
        return pad + (totals - before) * counts
