"""bitsandbytes: int8 with a scale for each output, and NF4 and FP4 in blocks."""

import json
import math
from collections.abc import Callable

import numpy as np

from jax_engine.errors import ModelError
from jax_engine.loaders.containers.tensors import FLOATS, SAME_REVISION
from jax_engine.loaders.matrices import ModuleTensors, StoredCodes, by_row
from jax_engine.loaders.quantization.scheme import Scheme, checked
from jax_engine.pallas_kernels.matmul.quantization import TABLES, Quantization
from jax_engine.pallas_kernels.numerics import ceil_div

_BLOCK_SIZE = 64


class Bitsandbytes(Scheme):
    """Reads bitsandbytes checkpoints."""

    method = "bitsandbytes"
    markers = ("SCB", "weight.absmax")

    def layout(self, module: str) -> Quantization:
        if self.settings.flag("load_in_8bit", False):
            return Quantization("int8")
        codes = self.settings.choice("bnb_4bit_quant_type", TABLES, "fp4")
        # Blocks run on from row to row. Groups that divide both are never cut.
        sizes = (size for block in self.spec.blocks for size in block.input_sizes)
        return checked(Quantization(codes, math.gcd(_BLOCK_SIZE, self.spec.hidden_size, *sizes)))

    def open(self, module: ModuleTensors, layout: Quantization) -> StoredCodes:
        return (_open_int8 if layout.codes == "int8" else _open_4_bit)(module, layout)


def _open_int8(module: ModuleTensors, layout: Quantization) -> StoredCodes:
    codes = module.take_bytes("weight", "int8")
    maxima = module.take("SCB", (module.outputs,))
    if module.has("weight_format") and module.take("weight_format", dtypes=["uint8"])[()].any():
        raise ModelError(f"{module.name}.weight is in a GPU's own order: save the model again")
    return StoredCodes(
        module, layout, codes, lambda rows: layout.group_words(by_row(maxima, rows) / 127)
    )


def _open_4_bit(module: ModuleTensors, layout: Quantization) -> StoredCodes:
    outputs, inputs, group_size = module.outputs, module.inputs, layout.group_size or 1
    name = f"weight.quant_state.bitsandbytes__{layout.codes}"
    text = module.take(name, dtypes=["uint8"])[()].tobytes()
    try:
        state = json.loads(text)
        shape, block_size = list(state["shape"]), int(state["blocksize"])
        nesting = int(state.get("nested_blocksize", 0)), float(state.get("nested_offset", 0))
    except (ValueError, KeyError, TypeError) as error:
        raise ModelError(f"tensor {module.name}.{name} is damaged: fetch it again") from error
    if shape != [outputs, inputs]:
        raise ModelError(
            f"tensor {module.name}.weight has shape {shape}, "
            f"but config.json calls for {[outputs, inputs]}: {SAME_REVISION}"
        )
    table = module.take("weight.quant_map", (16,))[()]
    if block_size < 1 or block_size % group_size or not np.allclose(table, TABLES[layout.codes]):
        raise ModelError(
            f"{module.name} has blocks of {block_size} or a quant_map of its own, which is not "
            "supported: quantize it with the defaults of bitsandbytes"
        )
    # The bytes may be stored as floats.
    item_size = np.dtype(module.take("weight", dtypes=["uint8", *FLOATS]).dtype).itemsize
    stored_shape = (outputs * inputs // (2 * item_size), 1)
    weight = module.take("weight", stored_shape, dtypes=["uint8", *FLOATS])
    maxima = _block_maxima(module, ceil_div(outputs * inputs, block_size), *nesting)

    def codes(rows: slice, columns: slice) -> np.ndarray:
        start, stop = (row * inputs // (2 * item_size) for row in (rows.start, rows.stop))
        pairs = np.ascontiguousarray(weight[start:stop]).view(np.uint8).reshape(-1, inputs // 2)
        both = np.empty((len(pairs), inputs), np.uint8)
        both[:, ::2], both[:, 1::2] = pairs >> 4, pairs & 15
        return both[:, columns]

    def groups(rows: slice) -> np.ndarray:
        starts = np.arange(rows.start * inputs, rows.stop * inputs, group_size)
        return layout.group_words(maxima(starts // block_size).reshape(-1, inputs // group_size))

    return StoredCodes(module, layout, codes, groups)


def _block_maxima(
    module: ModuleTensors, count: int, nested_size: int, nested_offset: float
) -> Callable[[np.ndarray], np.ndarray]:
    """Looks up blocks by number. Double quantization has quantized their maxima too."""
    if not nested_size:
        plain = module.take("weight.absmax", (count,))
        return lambda blocks: plain[()][blocks]
    codes = module.take("weight.absmax", (count,), dtypes=["uint8"])
    table = module.take("weight.nested_quant_map", (256,))
    scales = module.take("weight.nested_absmax", (ceil_div(count, nested_size),))
    return lambda blocks: (
        table[()][codes[()][blocks]] * scales[()][blocks // nested_size] + nested_offset
    )
