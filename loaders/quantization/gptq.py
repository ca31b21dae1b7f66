"""GPTQ. Codes are packed along the inputs, and zero points along the outputs."""

import numpy as np

from jax_engine.loaders.matrices import ModuleTensors, StoredCodes, read_fields, words_for
from jax_engine.loaders.quantization.scheme import Scheme, checked, group_size_in, matches
from jax_engine.models_flax.config import Config
from jax_engine.pallas_kernels.matmul.quantization import Codes, Quantization

_CODES: dict[int, Codes] = {2: "int2", 3: "int4", 4: "int4", 8: "int8"}


class Gptq(Scheme):
    """Reads AutoGPTQ and GPTQModel checkpoints."""

    method = "gptq"
    markers = ("qweight",)

    def layout(self, module: str) -> Quantization:
        self._is_version_1()
        self.settings.choice("pack_dtype", ["int32"], "int32")
        self.settings.refuse("is_marlin_format", "rotation", "adapter")
        settings = self._settings_of(module)
        size = group_size_in(settings, "group_size", -1)
        is_sorted = size is not None and settings.flag("desc_act", False)
        codes = _CODES[settings.choice("bits", _CODES)]
        return checked(Quantization(codes, size, "point", is_sorted))

    def expected_layout(self, module: str) -> Quantization | None:
        if module == self.spec.names.head and self.settings.flag("lm_head", False):
            return self.layout(module)
        rules = self.settings.section("dynamic")
        if any(rule.startswith("-:") and matches(rule[2:], module) for rule in rules):
            return None
        return super().expected_layout(module)

    def open(self, module: ModuleTensors, layout: Quantization) -> StoredCodes:
        bits, outputs = self._settings_of(module.name).size("bits"), module.outputs
        num_groups = layout.num_groups(module.inputs)
        weight = module.take_words("qweight", (words_for(module.inputs, bits), outputs))
        zeros = module.take_words("qzeros", (num_groups, words_for(outputs, bits)))
        scales = module.take("scales", (num_groups, outputs))
        index = None
        if layout.sorted_inputs or module.has("g_idx"):
            index = module.take("g_idx", (module.inputs,), dtypes=["int32", "int64"])

        def codes(rows: slice, columns: slice) -> np.ndarray:
            return read_fields(lambda words: weight[words, rows].T, columns, bits)

        def groups(rows: slice) -> np.ndarray:
            points = read_fields(lambda words: self._zero_words(zeros[:, words], bits), rows, bits)
            if bits == 3 and self._is_version_1():
                points = (points + 1) & 7
            return layout.group_words(scales[:, rows].T, points.T)

        return StoredCodes(module, layout, codes, groups, index)

    def _zero_words(self, words: np.ndarray, bits: int) -> np.ndarray:
        """Version 1 subtracts one from each field of a whole word, so a zero point of 0 borrows."""
        if bits == 3 or not self._is_version_1():
            return words
        return words.view(np.uint32) + np.uint32(0xFFFFFFFF // ((1 << bits) - 1))

    def _is_version_1(self) -> bool:
        key = "checkpoint_format" if "checkpoint_format" in self.settings.values else "format"
        return self.settings.choice(key, ["gptq", "gptq_v2"], "gptq") == "gptq"

    def _settings_of(self, module: str) -> Config:
        rules = Config(self.settings.section("dynamic"))
        for rule in rules.values:
            if not rule.startswith("-:") and matches(rule.removeprefix("+:"), module):
                return Config({**self.settings.values, **rules.section(rule)})
        return self.settings
