"""AWQ, in its GEMM layout. Codes and zero points are both packed along the outputs."""

import numpy as np

from jax_engine.loaders.containers.tensors import Tensor
from jax_engine.loaders.matrices import ModuleTensors, StoredCodes
from jax_engine.loaders.quantization.scheme import Scheme, checked, group_size_in
from jax_engine.models_flax.config import Config
from jax_engine.pallas_kernels.matmul.quantization import Quantization
from jax_engine.pallas_kernels.numerics import ceil_div

_NIBBLE_OF_OUTPUT = (0, 4, 1, 5, 2, 6, 3, 7)


class Awq(Scheme):
    """Reads AutoAWQ checkpoints."""

    method = "awq"
    markers = ("qweight",)

    def layout(self, module: str) -> Quantization:
        values = self.settings.values
        version = str(values.get("version") or values.get("format") or "gemm").lower()
        settings = Config({**values, "version": version}).with_defaults(
            bits=values.get("w_bit", 4), group_size=values.get("q_group_size", 128)
        )
        settings.choice("bits", [4])
        settings.choice("version", ["gemm"])
        return checked(Quantization("int4", group_size_in(settings, "group_size", 128), "point"))

    def open(self, module: ModuleTensors, layout: Quantization) -> StoredCodes:
        words, num_groups = ceil_div(module.outputs, 8), layout.num_groups(module.inputs)
        weight = module.take_words("qweight", (module.inputs, words))
        zeros = module.take_words("qzeros", (num_groups, words))
        scales = module.take("scales", (num_groups, module.outputs))
        return StoredCodes(
            module,
            layout,
            lambda rows, columns: _unpack(weight, rows, columns),
            lambda rows: layout.group_words(scales[:, rows].T, _unpack(zeros, rows, slice(None))),
        )


def _unpack(tensor: Tensor, rows: slice, columns: slice) -> np.ndarray:  # [rows, columns]
    words = np.ascontiguousarray(tensor[columns, rows.start // 8 : ceil_div(rows.stop, 8)].T)
    codes = np.empty((len(words), 8, words.shape[1]), np.uint8)
    for output, nibble in enumerate(_NIBBLE_OF_OUTPUT):
        codes[:, output] = words.view(np.uint8)[:, nibble // 2 :: 4] >> nibble % 2 * 4 & 15
    return codes.reshape(-1, words.shape[1])[rows.start % 8 :][: rows.stop - rows.start]
