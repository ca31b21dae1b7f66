from collections.abc import Sequence
from dataclasses import dataclass

import jax
import numpy as np
from jax.sharding import AxisType, Mesh

from jax_engine.errors import InvalidInputError
from jax_engine.models_flax.params.sharding import DATA_AXIS, MODEL_AXIS


@dataclass(frozen=True, kw_only=True)
class Topology:
    """An engine's devices: the model is sharded over one axis, and replicated over the other."""

    data: int = 1
    model: int

    @property
    def num_devices(self) -> int:
        return self.data * self.model

    def make_mesh(self, devices: Sequence[jax.Device], *, in_order: bool = False) -> Mesh:
        """From the first of `devices`. JAX orders a whole slice as a ring, unless `in_order`."""
        size = self.num_devices
        if size > len(devices):
            raise InvalidInputError(
                f"tensor_parallel_size is {self.model}, but JAX sees {len(devices)} "
                f"{devices[0].platform} device(s)"
            )
        ordered = np.array(devices[:size])
        if size == len(devices) and not in_order:
            ordered = jax.make_mesh((size,), ("ring",), (AxisType.Auto,), devices=devices).devices
        grid = ordered.reshape(self.data, self.model)
        return Mesh(grid, (DATA_AXIS, MODEL_AXIS), axis_types=(AxisType.Auto,) * 2)
