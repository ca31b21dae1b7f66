"""Quantization formats. Each decodes into the one form that kernels know."""

from collections.abc import Mapping
from typing import Any

from jax_engine.errors import InvalidInputError, ModelError
from jax_engine.loaders.quantization.awq import Awq
from jax_engine.loaders.quantization.bitsandbytes import Bitsandbytes
from jax_engine.loaders.quantization.compressed_tensors import CompressedTensors
from jax_engine.loaders.quantization.converted import Converted
from jax_engine.loaders.quantization.fp4 import Mxfp4
from jax_engine.loaders.quantization.fp8 import Fp8
from jax_engine.loaders.quantization.gptq import Gptq
from jax_engine.loaders.quantization.modelopt import ModelOpt
from jax_engine.loaders.quantization.rounding import LAYOUTS, Rounding
from jax_engine.loaders.quantization.scheme import Scheme
from jax_engine.loaders.quantization.torchao import Torchao
from jax_engine.models_flax.config import Config
from jax_engine.models_flax.registry import text_settings
from jax_engine.models_flax.spec import ModelSpec

_SCHEMES: dict[str, type[Scheme]] = {
    scheme.method: scheme
    for scheme in (
        *(Gptq, Awq, CompressedTensors, Fp8, ModelOpt, Mxfp4),
        *(Bitsandbytes, Torchao, Converted),
    )
}


def read_scheme(values: Mapping[str, Any], spec: ModelSpec, asked: str | None) -> Scheme | None:
    """From config.json's `values` and the `quantization` option. None is a dense model."""
    config = Config(text_settings(values))
    settings = Config(config.section("quantization_config") or config.section("compression_config"))
    if not settings.values:
        if asked is not None and asked not in LAYOUTS:
            raise InvalidInputError(
                f"quantization={asked!r} needs a checkpoint in that format, and this one is dense; "
                f"these quantize it while it loads: {', '.join(LAYOUTS)}"
            )
        return None if asked is None else Rounding(Config({"method": asked}), spec)

    is_old_bitsandbytes = {"load_in_4bit", "load_in_8bit"} & settings.values.keys()
    method = settings.text("quant_method", "bitsandbytes" if is_old_bitsandbytes else None).lower()
    if method not in _SCHEMES:
        known = ", ".join(name for name in _SCHEMES if name != Converted.method)
        file = settings.text("file", "config.json")
        raise ModelError(
            f"the quant_method {method!r} in {file} is not supported: use the unquantized "
            f"model, or one in any of {known}"
        )
    scheme = _SCHEMES[method](settings, spec)
    if asked and asked.removesuffix("_fp4") != scheme.method:  # vLLM has modelopt_fp4 too.
        raise InvalidInputError(
            f"quantization={asked!r} does not match the checkpoint, which is {scheme.method!r} "
            "already: leave it unset"
        )
    scheme.layout(spec.names.layer_prefix(0) + spec.names.attention_out)  # Checks the settings.
    return scheme
