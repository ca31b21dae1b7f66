"""The quantized modules of a converted checkpoint: the kernels' form, before it is laid out.

This is a stored format. What is written here must stay readable; see docs/models.md.
"""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any, get_args

import numpy as np

from jax_engine.errors import ModelError
from jax_engine.loaders.matrices import Matrix, ModuleTensors, StoredCodes, read_bytes
from jax_engine.loaders.quantization.scheme import Scheme, checked
from jax_engine.models_flax.config import Config
from jax_engine.models_flax.spec import ModelSpec
from jax_engine.pallas_kernels.matmul.quantization import (
    MXFP4,
    NVFP4,
    CodedMatrix,
    Codes,
    Quantization,
    Scales,
    Zeros,
    pack_fields,
)
from jax_engine.pallas_kernels.numerics import ceil_div


class Converted(Scheme):
    """Reads the quantized checkpoints that `jax-engine convert` writes."""

    method = "jax_engine"
    markers = ("codes",)

    def __init__(self, settings: Config, spec: ModelSpec) -> None:
        super().__init__(settings, spec)
        self.method = settings.text("source_method")
        self._layouts: dict[str, Quantization] = {}
        for entry in map(Config, settings.items("layouts", dict)):
            layout = Quantization(
                entry.choice("codes", get_args(Codes)),
                entry.count("group_size") or None,
                entry.choice("zeros", get_args(Zeros)),
                entry.flag("sorted_inputs", False),
                entry.choice("scales", get_args(Scales), "float32"),
            )
            if (layout.has_factors or layout.codes == "e2m1") and layout not in (MXFP4, NVFP4):
                raise ModelError(f"config.json lists the layout {layout}, which does not exist")
            self._layouts |= dict.fromkeys(entry.items("modules"), checked(layout))

    def layout(self, module: str) -> Quantization | None:
        return self._layouts.get(module)

    def expected_layout(self, module: str) -> Quantization | None:
        return self.layout(module)

    def open(self, module: ModuleTensors, layout: Quantization) -> StoredCodes:
        outputs, inputs, per_byte = module.outputs, module.inputs, 8 // layout.bits
        packed = module.take("codes", (outputs, ceil_div(inputs, per_byte)), dtypes=["uint8"])
        shape, word = (
            (outputs, layout.num_groups(inputs)),
            "uint8" if layout.has_factors else "uint32",
        )
        words = module.take("groups", shape, dtypes=[word])
        index = module.take_words("g_idx", (inputs,)) if layout.sorted_inputs else None
        factors = module.take("factors", (outputs, 1)).__getitem__ if layout.has_factors else None
        codes = functools.partial(read_bytes, packed, layout.bits)
        return StoredCodes(module, layout, codes, words.__getitem__, index, factors)


def format_version(layouts: Iterable[Quantization]) -> int:
    """The earliest that can hold these, so that as many releases as possible open it."""
    return 2 if any(layout.has_factors for layout in layouts) else 1


def describe(source_method: str, layouts: Mapping[str, Quantization]) -> dict[str, Any]:
    """The `quantization_config`."""
    modules: dict[Quantization, list[str]] = {}
    for module, layout in layouts.items():
        modules.setdefault(layout, []).append(module)
    entries = [{**dataclasses.asdict(key), "modules": names} for key, names in modules.items()]
    return {"quant_method": "jax_engine", "source_method": source_method, "layouts": entries}


def encode(matrix: Matrix, layout: Quantization, rows: slice, inputs: int) -> dict[str, np.ndarray]:
    """The tensors of a module that have a row for each output."""
    coded = matrix.read(rows, slice(0, inputs))
    assert isinstance(coded, CodedMatrix)
    order = matrix.order()
    codes = coded.codes if order is None else coded.codes.take(np.argsort(order), axis=1)
    tensors = {"codes": pack_fields(codes, layout.bits), "groups": coded.groups}
    return tensors if coded.factors is None else tensors | {"factors": coded.factors}


def encode_order(matrix: Matrix, layout: Quantization) -> dict[str, np.ndarray]:
    order = matrix.order()
    if order is None or layout.group_size is None:
        return {}
    return {"g_idx": (np.argsort(order) // layout.group_size).astype(np.int32)}
