"""The 4-bit floats with 8-bit scales, MXFP4 and NVFP4, which several formats hold."""

import dataclasses
import functools

import numpy as np

from jax_engine.loaders.containers.tensors import Tensor
from jax_engine.loaders.matrices import ModuleTensors, StoredCodes, by_row, read_bytes
from jax_engine.loaders.quantization.scheme import Scheme
from jax_engine.pallas_kernels.matmul.quantization import MXFP4, Quantization
from jax_engine.pallas_kernels.numerics import ceil_div


class Mxfp4(Scheme):
    """Reads gpt-oss's checkpoints, in which only the experts are quantized."""

    method = "mxfp4"
    markers = ("weight_blocks",)

    def layout(self, module: str) -> Quantization | None:
        return MXFP4 if f".{self.spec.names.expert.partition('{')[0]}" in module else None

    def open(self, module: ModuleTensors, layout: Quantization) -> StoredCodes:
        groups = layout.num_groups(module.inputs)
        blocks = module.take("weight_blocks", (module.outputs, groups, 16), dtypes=["uint8"])

        def read(index: tuple[slice, ...]) -> np.ndarray:
            rows = blocks[index[0]]
            return rows.reshape(len(rows), -1)[:, index[1]]

        packed = dataclasses.replace(blocks, shape=(module.outputs, 16 * groups), read=read)
        return open_fp4(module, layout, packed, "weight_scales")


def take_packed(module: ModuleTensors, part: str) -> Tensor:
    return module.take(part, (module.outputs, ceil_div(module.inputs, 2)), dtypes=["uint8"])


def open_fp4(
    module: ModuleTensors,
    layout: Quantization,
    packed: Tensor,  # [outputs, inputs / 2] uint8, low half first
    scales_name: str,
    factor_name: str | None = None,  # Of the tensor's own scale.
    *,
    divides: bool = False,  # Whether that one is stored as its inverse.
) -> StoredCodes:
    dtypes = ["uint8", "float8_e8m0fnu"] if layout == MXFP4 else ["float8_e4m3fn"]
    shape = module.outputs, layout.num_groups(module.inputs)
    scales = module.take(scales_name, shape, dtypes=dtypes)
    factor = None if factor_name is None else module.take(factor_name, (), (1,))

    def factors(rows: slice) -> np.ndarray:
        if factor is None:
            return np.ones((rows.stop - rows.start, 1), np.float32)
        return 1 / by_row(factor, rows) if divides else by_row(factor, rows)

    codes = functools.partial(read_bytes, packed, 4)
    return StoredCodes(module, layout, codes, lambda r: scales[r].view(np.uint8), factors=factors)
