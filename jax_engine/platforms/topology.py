from collections.abc import Sequence
from dataclasses import dataclass

import jax
import numpy as np
from jax.sharding import AxisType, Mesh

from jax_engine.errors import InvalidInputError
from jax_engine.models_flax.params.sharding import DEVICE_AXES
from jax_engine.options import EngineOptions


@dataclass(frozen=True, kw_only=True)
class Topology:
    """An engine's devices: the model is sharded over one axis, and replicated over the other."""

    data: int = 1
    model: int

    @classmethod
    def of(cls, options: EngineOptions) -> "Topology":
        return cls(data=options.data_parallel_size, model=options.tensor_parallel_size)

    def __str__(self) -> str:
        replicas = f" and data_parallel_size is {self.data}" if self.data > 1 else ""
        return f"tensor_parallel_size is {self.model}{replicas}"

    @property
    def num_devices(self) -> int:
        return self.data * self.model

    def make_mesh(self, devices: Sequence[jax.Device], *, in_order: bool = False) -> Mesh:
        """From the first of `devices`. JAX orders a whole slice by its links, unless `in_order`."""
        size = self.num_devices
        if size > len(devices):
            raise InvalidInputError(
                f"{self}, but JAX sees {len(devices)} {devices[0].platform} device(s)"
            )
        ordered = np.array(devices[:size])
        if size == len(devices) and not in_order:
            shape = (size,) if self.data == 1 else (self.data, self.model)
            names, types = DEVICE_AXES[-len(shape) :], (AxisType.Auto,) * len(shape)
            ordered = jax.make_mesh(shape, names, types, devices=devices).devices
        grid = ordered.reshape(self.data, self.model)
        return Mesh(grid, DEVICE_AXES, axis_types=(AxisType.Auto,) * 2)
