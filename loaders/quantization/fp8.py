"""FP8, with a scale for each tensor, output or block."""

from jax_engine.errors import ModelError
from jax_engine.loaders.containers.tensors import FLOATS
from jax_engine.loaders.matrices import ModuleTensors, StoredCodes, by_row
from jax_engine.loaders.quantization.scheme import Scheme, checked
from jax_engine.models_flax.config import Config
from jax_engine.pallas_kernels.matmul.quantization import Quantization
from jax_engine.pallas_kernels.numerics import ceil_div


class Fp8(Scheme):
    """Reads checkpoints whose quant_method is "fp8"."""

    method = "fp8"
    markers = ("weight_scale", "weight_scale_inv")

    def layout(self, module: str) -> Quantization:
        return checked(Quantization("fp8", block_shape(self.settings, "weight_block_size")[1]))

    def open(self, module: ModuleTensors, layout: Quantization) -> StoredCodes:
        block_rows, _ = block_shape(self.settings, "weight_block_size")
        codes = module.take_bytes("weight", "float8_e4m3fn")
        # Both names hold what the codes are multiplied by.
        name = "weight_scale" if module.has("weight_scale") else "weight_scale_inv"
        shapes = scale_shapes(module, layout, block_rows)
        scales = module.take(name, *shapes, dtypes=[*FLOATS, "float8_e8m0fnu"])
        module.ignore("input_scale", "activation_scale")
        return StoredCodes(
            module, layout, codes, lambda rows: layout.group_words(by_row(scales, rows, block_rows))
        )


def block_shape(settings: Config, key: str) -> tuple[int, int | None]:
    """The outputs and inputs that share a scale."""
    sizes = settings.items(key, int)
    if sizes and (len(sizes) != 2 or min(sizes) < 1):
        raise ModelError(f"{key!r} in config.json must be two sizes, not {sizes}")
    return (sizes[0], sizes[1]) if sizes else (1, None)


def scale_shapes(
    module: ModuleTensors, layout: Quantization, block_rows: int
) -> list[tuple[int, ...]]:
    blocks = (ceil_div(module.outputs, block_rows), layout.num_groups(module.inputs))
    return [blocks] if layout.group_size else [blocks, blocks[:1], (), (1,), (1, 1)]
