"""The two 2:4 formats of compressed-tensors. The pruned weights become zeros."""

import functools

import numpy as np

from jax_engine.errors import ModelError
from jax_engine.loaders.containers.tensors import FLOATS, Tensor, Tensors
from jax_engine.loaders.matrices import ModuleTensors, StoredCodes
from jax_engine.pallas_kernels.matmul.quantization import Quantization, unpack_fields
from jax_engine.pallas_kernels.numerics import ceil_div

_TILE = 64  # Outputs in one of Marlin's tiles, which holds 16 kept weights of each.


def expand_bitmasks(tensors: Tensors) -> None:
    """Gives each module with a bitmask the `weight` that it stands for."""
    suffix = ".bitmask"
    for module in [name.removesuffix(suffix) for name in tensors.by_name if name.endswith(suffix)]:
        kept = tensors.take(f"{module}.compressed", dtypes=[*FLOATS, "int8", "float8_e4m3fn"])
        outputs, inputs = kept.shape[0], 2 * kept.shape[-1]
        mask = tensors.take(module + suffix, (outputs, ceil_div(inputs, 8)), dtypes=["uint8"])
        tensors.used.add(f"{module}.shape")
        read = functools.partial(_scatter, module, kept, mask)
        tensors.add(f"{module}.weight", Tensor((outputs, inputs), kept.dtype, kept.file, read))


def _scatter(module: str, kept: Tensor, mask: Tensor, index: tuple[slice, ...]) -> np.ndarray:
    rows, columns = index
    values = kept[rows]
    is_kept = np.unpackbits(mask[rows], 1, 2 * values.shape[1], "little").view(bool)
    if (is_kept.sum(axis=1) != values.shape[1]).any():
        raise ModelError(f"{module}.bitmask in {mask.file} is damaged: fetch it again")
    dense = np.zeros(is_kept.shape, values.dtype)
    dense[is_kept] = values.ravel()
    return dense[:, columns]


def open_marlin_24(module: ModuleTensors, layout: Quantization) -> StoredCodes:
    outputs, inputs, bits = module.outputs, module.inputs, layout.bits
    if outputs % _TILE or inputs % 64 or layout.codes not in ("int4", "int8"):
        raise ModelError(f"{module.name} cannot be in marlin-24 format: check config.json")
    weight = module.take_words("weight_packed", (inputs // 32, outputs * bits // 2))
    scales = module.take("scale_packed", (layout.num_groups(inputs), outputs))
    meta = module.take("meta", (inputs // 32, 2 * outputs), dtypes=["int16"])

    def codes(rows: slice, columns: slice) -> np.ndarray:
        first, end = rows.start // _TILE, ceil_div(rows.stop, _TILE)
        fields = unpack_fields(weight[:, first * 32 * bits : end * 32 * bits], bits)
        kept = _by_output(fields, _code_places(bits))
        words = _by_output(meta[:, first * 2 * _TILE : end * 2 * _TILE], _meta_places())
        # Each kept weight has two bits that place it among four inputs.
        places = unpack_fields(words, 2).reshape(len(kept), -1, 2)
        dense = np.full((len(kept), inputs // 4, 4), 1 << bits - 1, np.uint8)
        np.put_along_axis(dense, places, kept.reshape(places.shape), axis=2)
        own = slice(rows.start - first * _TILE, rows.stop - first * _TILE)
        return dense.reshape(len(kept), inputs)[own, columns]

    def groups(rows: slice) -> np.ndarray:
        values = scales[()]
        if layout.group_size and layout.group_size < inputs // 2:  # Then each eight are shuffled.
            values = values.reshape(len(values), -1, 4, 2).swapaxes(2, 3).reshape(values.shape)
        return layout.group_words(values[:, rows].T)

    return StoredCodes(module, layout, codes, groups)


def _by_output(tiles: np.ndarray, places: np.ndarray) -> np.ndarray:
    """From [stretches, tiles * tile size] to [outputs, stretches * places for each output]."""
    picked = tiles.reshape(len(tiles), -1, places.size)[:, :, places]
    return picked.transpose(1, 2, 0, 3).reshape(picked.shape[1] * _TILE, -1)


def _code_places(bits: int) -> np.ndarray:
    """Where in a tile each output's 16 kept weights are."""
    field = np.arange(_TILE * 16)
    thread = field // 32
    turn = np.array([0, 2, 4, 6, 1, 3, 5, 7] if bits == 4 else [0, 2, 1, 3, 4, 6, 5, 7])[field % 8]
    output = 16 * (thread // 8) + 8 * (thread // 4 % 2) + 4 * (turn // 4) + field % 32 // 8
    places = np.empty((_TILE, 16), int)
    places[output, 2 * (thread % 4) + np.array([0, 1, 8, 9])[turn % 4]] = field
    return places


def _meta_places() -> np.ndarray:
    """The same for each output's two words of positions, in CUTLASS's order."""
    output, word = np.indices((_TILE, 2))
    within_eight = 64 * (output // 2 % 2) + 4 * (output % 2) + output // 4 % 2
    return within_eight + 8 * (output // 8) + 2 * word
