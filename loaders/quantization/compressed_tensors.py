"""compressed-tensors, which llm-compressor writes."""

import numpy as np

from jax_engine.loaders.containers.tensors import Tensor, Tensors
from jax_engine.loaders.matrices import ModuleTensors, StoredCodes, by_row, read_fields, words_for
from jax_engine.loaders.quantization import fp4, sparse
from jax_engine.loaders.quantization.fp8 import block_shape, scale_shapes
from jax_engine.loaders.quantization.scheme import Scheme, checked, matches
from jax_engine.models_flax.config import Config
from jax_engine.pallas_kernels.matmul.quantization import MXFP4, NVFP4, Codes, Quantization

_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "marlin-24"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized"),
)
_SORTED_ORDERS = (True, "group", "dynamic")
_INTEGERS: dict[int, Codes] = {2: "int2", 4: "int4", 8: "int8"}


class CompressedTensors(Scheme):
    """Reads integer, FP8, FP4 and 2:4 sparse checkpoints in this format."""

    method = "compressed-tensors"
    markers = ("weight_scale", "scale_packed")

    def layout(self, module: str) -> Quantization | None:
        self.settings.refuse("transform_config")
        sparsity = Config(self.settings.section("sparsity_config"))
        sparsity.choice("format", ["dense", "sparse-24-bitmask"], "dense")
        weights = self._weights_of(module)
        if weights is None:
            return None
        is_float = weights.choice("type", ["int", "float"], "int") == "float"
        bits = weights.choice("num_bits", [4, 8] if is_float else _INTEGERS, 8)
        if is_float and bits == 4:
            is_nvfp4 = weights.choice("strategy", ["tensor_group", "group"]) == "tensor_group"
            weights.choice("group_size", [16 if is_nvfp4 else 32])
            return NVFP4 if is_nvfp4 else MXFP4
        strategy = weights.choice("strategy", ["tensor", "channel", "group", "block"], "tensor")
        size = block_shape(weights, "block_structure")[1] if strategy == "block" else None
        size = weights.size("group_size") if strategy == "group" else size
        is_sorted = size is not None and weights.values.get("actorder") in _SORTED_ORDERS
        is_symmetric = is_float or weights.flag("symmetric", True)
        codes: Codes = "fp8" if is_float else _INTEGERS[bits]
        return checked(Quantization(codes, size, "none" if is_symmetric else "point", is_sorted))

    def expected_layout(self, module: str) -> Quantization | None:
        if any(_targets(target, module) for target in self.settings.items("ignore")):
            return None
        return super().expected_layout(module)

    def prepare(self, tensors: Tensors) -> None:
        sparse.expand_bitmasks(tensors)

    def open(self, module: ModuleTensors, layout: Quantization) -> StoredCodes:
        if module.has("scale_packed"):
            return sparse.open_marlin_24(module, layout)
        if layout.has_factors:
            module.ignore("weight_shape", "input_global_scale")
            packed = fp4.take_packed(module, "weight_packed")
            factor = "weight_global_scale" if layout == NVFP4 else None
            return fp4.open_fp4(module, layout, packed, "weight_scale", factor, divides=True)
        outputs, inputs, bits = module.outputs, module.inputs, layout.bits
        weights = self._weights_of(module.name) or Config({})
        is_blocks = weights.values.get("strategy") == "block"
        block_rows = block_shape(weights, "block_structure")[0] if is_blocks else 1
        shapes = scale_shapes(module, layout, block_rows)
        scales = module.take("weight_scale", *shapes)
        if is_packed := module.has("weight_packed"):
            weight = module.take_words("weight_packed", (outputs, words_for(inputs, bits)))
        else:
            read = module.take_bytes("weight", "float8_e4m3fn" if layout.codes == "fp8" else "int8")
        zeros = index = None
        if layout.zeros == "point":
            in_words = (words_for(outputs, bits), layout.num_groups(inputs))
            zeros = module.take("weight_zero_point", in_words, *shapes, dtypes=["int32", "int8"])
        if layout.sorted_inputs:
            index = module.take("weight_g_idx", (inputs,), dtypes=["int32"])
        module.ignore("weight_shape", "input_scale", "input_zero_point")

        def codes(rows: slice, columns: slice) -> np.ndarray:
            if is_packed:
                return read_fields(lambda words: weight[rows, words], columns, bits)
            return read(rows, columns) - np.uint8(128 - (1 << bits - 1))

        def groups(rows: slice) -> np.ndarray:
            points = None if zeros is None else _zero_points(zeros, rows, bits, block_rows)
            return layout.group_words(by_row(scales, rows, block_rows), points)

        return StoredCodes(module, layout, codes, groups, index)

    def _weights_of(self, module: str) -> Config | None:
        """An exact name counts before a pattern, and a pattern before a class."""
        sections = Config(self.settings.section("config_groups"))
        groups = [Config(sections.section(name)) for name in sections.values]
        ranked = [
            (target == "Linear", target != module, number)
            for number, group in enumerate(groups)
            for target in group.items("targets")
            if group.section("weights") and (target == "Linear" or _targets(target, module))
        ]
        if not ranked:
            return None
        group = groups[min(ranked)[-1]]
        group.choice("format", [*_FORMATS, "dense"], self.settings.text("format", "dense"))
        return Config(group.section("weights"))


def _targets(target: str, module: str) -> bool:
    return matches(target[3:], module) if target.startswith("re:") else target == module


def _zero_points(zeros: Tensor, rows: slice, bits: int, block_rows: int) -> np.ndarray:
    if zeros.dtype == "int32":
        return read_fields(lambda words: zeros[words].T, rows, bits).T
    return by_row(zeros, rows, block_rows) + (1 << bits - 1)
