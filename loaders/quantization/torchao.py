"""torchao: int8, and int4 in its plain and its tensor-core layout."""

import numpy as np

from jax_engine.errors import ModelError
from jax_engine.loaders.containers.tensors import Tensors
from jax_engine.loaders.matrices import ModuleTensors, StoredCodes, by_row
from jax_engine.loaders.quantization.fp8 import scale_shapes
from jax_engine.loaders.quantization.scheme import Scheme, checked
from jax_engine.models_flax.config import Config
from jax_engine.pallas_kernels.matmul.quantization import Quantization, unpack_fields
from jax_engine.pallas_kernels.numerics import ceil_div, round_up

_INT4 = ("Int4WeightOnlyConfig", "int4_weight_only")
_INT8 = (
    "Int8WeightOnlyConfig",
    "int8_weight_only",
    "Int8DynamicActivationInt8WeightConfig",
    "int8_dynamic_activation_int8_weight",
)
_BY_MODULE = ("FqnToConfig", "ModuleFqnToConfig")
_TILE_INPUTS = 128


class Torchao(Scheme):
    """Reads torchao checkpoints."""

    method = "torchao"
    markers = ("_weight_qdata",)

    def layout(self, module: str) -> Quantization:
        chosen = self.settings.values.get("quant_type")
        if isinstance(chosen, str):
            config = Config({"_type": chosen, "_data": self.settings.section("quant_type_kwargs")})
        else:
            config = Config(Config(self.settings.section("quant_type")).section("default"))
        if config.choice("_type", [*_INT4, *_INT8, *_BY_MODULE]) in _INT4:
            size = Config(config.section("_data")).size("group_size", 128)
            return checked(Quantization("int4", size, "offset"))
        return Quantization("int8")

    def stored_layout(self, module: str, tensors: Tensors) -> Quantization | None:
        """The tensors say more than the config, which has had many forms."""
        if f"{module}._weight_qdata" not in tensors:
            return None
        codes = tensors.find(f"{module}._weight_qdata")
        zeros = tensors.by_name.get(f"{module}._weight_zero_point")
        is_tiled = len(codes.shape) == 4
        scales = tensors.find(f"{module}._weight_{'scale_and_zero' if is_tiled else 'scale'}")
        if is_tiled or (zeros and zeros.dtype == "bfloat16"):
            inputs = codes.shape[1] * _TILE_INPUTS if is_tiled else 2 * codes.shape[-1]
            return checked(Quantization("int4", inputs // scales.shape[0], "offset"))
        groups = scales.shape[1] if len(scales.shape) == 2 else 1
        size = codes.shape[-1] // groups if groups > 1 else None
        return checked(Quantization("int8", size, "point" if zeros and zeros[()].any() else "none"))

    def open(self, module: ModuleTensors, layout: Quantization) -> StoredCodes:
        if module.has("_weight_act_pre_scale"):
            raise ModelError(
                f"{module.name} has an act_pre_scale (torchao's AWQ or SmoothQuant), which is not "
                "supported: use a weight-only checkpoint"
            )
        if layout.codes == "int8":
            return _open_int8(module, layout)
        return (_open_tiles if module.has("_weight_scale_and_zero") else _open_int4)(module, layout)


def _open_int8(module: ModuleTensors, layout: Quantization) -> StoredCodes:
    codes = module.take_bytes("_weight_qdata", "int8")
    scales = module.take("_weight_scale", *scale_shapes(module, layout, 1))
    zeros = None
    if layout.zeros == "point":
        zeros = module.take("_weight_zero_point", scales.shape, dtypes=["int8", "int32", "int64"])
    module.ignore("_weight_zero_point", "_weight_act_quant_scale", "_weight_act_quant_zero_point")

    def groups(rows: slice) -> np.ndarray:
        points = None if zeros is None else by_row(zeros, rows) + 128
        return layout.group_words(by_row(scales, rows), points)

    return StoredCodes(module, layout, codes, groups)


def _open_int4(module: ModuleTensors, layout: Quantization) -> StoredCodes:
    weight = module.take("_weight_qdata", (module.outputs, module.inputs // 2), dtypes=["int8"])
    shape = (layout.num_groups(module.inputs), module.outputs)
    scales = module.take("_weight_scale", shape, dtypes=["bfloat16"])
    offsets = module.take("_weight_zero_point", shape, dtypes=["bfloat16"])
    return StoredCodes(
        module,
        layout,
        lambda rows, columns: unpack_fields(weight[rows], 4)[:, columns] ^ 8,  # They are signed.
        lambda rows: layout.group_words(scales[:, rows].T, offsets[:, rows].T),
    )


def _open_tiles(module: ModuleTensors, layout: Quantization) -> StoredCodes:
    outputs, inputs = round_up(module.outputs, 8), round_up(module.inputs, 1024)
    tiles = module.take_words("_weight_qdata", (outputs // 8, inputs // _TILE_INPUTS, 32, 4))
    shape = (layout.num_groups(inputs), outputs, 2)
    pairs = module.take("_weight_scale_and_zero", shape, dtypes=["bfloat16"])

    def codes(rows: slice, columns: slice) -> np.ndarray:
        words = tiles[rows.start // 8 : ceil_div(rows.stop, 8)]
        nibbles = unpack_fields(words.reshape(len(words), -1), 4)
        # A warp's thread t holds output t // 4, at the inputs 32w + 8e + 2(t % 4) + o.
        split = nibbles.reshape(len(words), -1, 8, 4, 4, 2, 4)
        whole = np.einsum("tcrpwoe->trcwepo", split).reshape(-1, inputs)
        return whole[rows.start % 8 :][: rows.stop - rows.start, columns]

    return StoredCodes(module, layout, codes, lambda rows: layout.group_words(*pairs[:, rows].T))
