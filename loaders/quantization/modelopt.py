"""NVIDIA's Model Optimizer: FP8, NVFP4, and checkpoints that mix them."""

import fnmatch
import functools
import re

from jax_engine.loaders.containers.tensors import Tensors
from jax_engine.loaders.matrices import ModuleTensors, StoredCodes, by_row
from jax_engine.loaders.quantization import fp4
from jax_engine.loaders.quantization.fp8 import scale_shapes
from jax_engine.loaders.quantization.scheme import Scheme
from jax_engine.models_flax.config import Config
from jax_engine.pallas_kernels.matmul.quantization import NVFP4, Quantization

_FP8, _MIXED = Quantization("fp8"), "MIXED_PRECISION"
_ALGORITHMS = {
    "FP8": _FP8,
    "FP8_PER_CHANNEL_PER_TOKEN": _FP8,
    "NVFP4": NVFP4,
    "W4A16_NVFP4": NVFP4,
}


class ModelOpt(Scheme):
    """Reads ModelOpt's checkpoints. Their settings are in config.json or hf_quant_config.json."""

    method = "modelopt"

    def layout(self, module: str) -> Quantization | None:
        parts = module.split(".")  # An entry may stand for all the experts of a layer.
        names = (".".join(parts[:count]) for count in range(len(parts), -1, -1))
        return next((self._layouts[name] for name in names if name in self._layouts), None)

    def expected_layout(self, module: str) -> Quantization | None:
        return None if self._excluded.match(module) else super().expected_layout(module)

    def stored_layout(self, module: str, tensors: Tensors) -> Quantization | None:
        """From the tensors alone, because the settings' patterns overlap and have gaps."""
        if f"{module}.weight_scale_2" in tensors:
            return NVFP4
        return _FP8 if f"{module}.weight_scale" in tensors else None

    def open(self, module: ModuleTensors, layout: Quantization) -> StoredCodes:
        module.ignore("input_scale")
        if layout == NVFP4:
            packed = fp4.take_packed(module, "weight")
            return fp4.open_fp4(module, layout, packed, "weight_scale", "weight_scale_2")
        codes = module.take_bytes("weight", "float8_e4m3fn")
        scales = module.take("weight_scale", *scale_shapes(module, layout, 1))
        return StoredCodes(module, layout, codes, lambda r: layout.group_words(by_row(scales, r)))

    @functools.cached_property
    def _layouts(self) -> dict[str, Quantization]:
        """By a module or its parent. The empty name is the whole model's."""
        file = self.settings.text("file", "config.json")
        settings = Config(self.settings.values, file)
        if not settings.values.get("quant_algo"):  # Only the KV cache is quantized.
            return {}
        entries = {"": settings}
        if settings.choice("quant_algo", [*_ALGORITHMS, _MIXED]) == _MIXED:
            layers = Config(settings.section("quantized_layers"), file)
            entries = {name: Config(layers.section(name), file) for name in layers.values}
        layouts = {}
        for name, entry in entries.items():
            layouts[name] = _ALGORITHMS[entry.choice("quant_algo", _ALGORITHMS)]
            if layouts[name] == NVFP4:
                entry.choice("group_size", [16], 16)
        return layouts

    @functools.cached_property
    def _excluded(self) -> re.Pattern[str]:
        globs = self.settings.items("ignore") + self.settings.items("exclude_modules")
        return re.compile("|".join(map(fnmatch.translate, ["", *globs])))
