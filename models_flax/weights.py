"""Weights, dense or quantized. Each holds a recipe until the loader puts an array in its place."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_engine.models_flax.recipes import MatrixRecipe, OrderRecipe, Source, VectorRecipe
from jax_engine.models_flax.sharding import MESH_AXIS, Axis
from jax_engine.pallas_kernels.matmul.interface import MatmulKernel


class Rows(NamedTuple):
    """Entry `first + i` of a stack multiplies the next `counts[i]` rows. The rest are padding."""

    first: jax.Array  # []
    counts: jax.Array  # [matrices]

    @classmethod
    def of_one(cls, entry: jax.Array | int, count: jax.Array) -> "Rows":
        return cls(jnp.int32(entry), count.reshape(1))


class Weight(nnx.Module):
    """Matrices [outputs, inputs], in their kernel's layout."""

    def __init__(self, sources: tuple[Source, ...], kernel: MatmulKernel) -> None:
        self.kernel = kernel
        self.inputs = given = sources[0].axes[1]
        group_size = kernel.quantization and kernel.quantization.group_size
        is_sorted = kernel.quantization and kernel.quantization.sorted_inputs
        order = None
        if is_sorted or (group_size and given.cuts_groups_of(group_size)):
            # A device must hold whole groups, so it picks its inputs from all the activations.
            held = given
            if given.shares:
                held = Axis.split(given.size, len(given.shares), group_size or 1)
            sources = tuple(replace(each, axes=(each.axes[0], held)) for each in sources)
            order = nnx.Param(OrderRecipe(sources=sources[:1], activations=given))
        recipe = MatrixRecipe(sources=sources, kernel=kernel)
        self.outputs = recipe.outputs
        self.stack: nnx.Param[Any] = nnx.Param(recipe)
        self.order: nnx.Param[Any] | None = nnx.data(order)

    def matmul(self, x: jax.Array, rows: Rows) -> jax.Array:  # [rows, inputs] -> [rows, outputs]
        if self.order is not None:
            x = self._pick_inputs(x, self.order.get_value(), rows)
        elif self.kernel.quantization and len({*map(len, self.inputs.shares)}) > 1:
            # Padding cannot be coded as a weight of zero, so its activations are cleared.
            sizes = jnp.array([*map(len, self.inputs.shares)])
            x = jnp.where(np.arange(x.shape[1])[None] < sizes[jax.lax.axis_index(MESH_AXIS)], x, 0)
        return self.kernel.matmul(x, self.stack.get_value(), *rows, self.outputs)

    def take_rows(self, ids: jax.Array) -> jax.Array:
        """Rows `ids` [n] of a stack of one."""
        return self.kernel.take_rows(self.stack.get_value(), ids, self.inputs.local_size)

    def _pick_inputs(self, x: jax.Array, orders: jax.Array, rows: Rows) -> jax.Array:
        if len(self.inputs.shares) > 1:
            x = jax.lax.all_gather(x, MESH_AXIS, axis=1, tiled=True)
        if len(rows.counts) == 1:
            return jnp.take(x, orders[rows.first], axis=1, fill_value=0)
        matrices = (jnp.arange(len(x))[:, None] >= jnp.cumsum(rows.counts)[None, :-1]).sum(axis=1)
        return jnp.take_along_axis(x, orders[rows.first + matrices], axis=1, fill_value=0)


class Vector(nnx.Module):
    """A norm's scale, a bias or the like."""

    def __init__(self, *sources: Source, is_optional: bool = False) -> None:
        self.stack: nnx.Param[Any] = nnx.Param(
            VectorRecipe(sources=sources, is_optional=is_optional)
        )

    def __call__(self, entry: jax.Array | int) -> jax.Array:  # [1, size]
        return jax.lax.dynamic_slice_in_dim(self.stack.get_value(), entry, 1)
