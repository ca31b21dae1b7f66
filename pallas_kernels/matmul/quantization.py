"""The one form of quantized weights that kernels know. Every file format is decoded into it.

A weight is a code, and each group of consecutive inputs of one output shares a 32-bit word:

    zeros     the group's word                                   weight
    "none"    a float32 scale                                    scale * value(code)
    "point"   a float32 scale whose lowest bits hold a code      scale * (code - that code)
    "offset"  a bfloat16 scale above a bfloat16 offset           scale * value(code) + offset

The value of an integer code is the code less half its range.

MXFP4 and NVFP4 have groups so small that their scales stay in 8 bits. A word then holds those of
four groups, lowest bits first, and one more word has a float32 factor for the whole output.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import ml_dtypes
import numpy as np

from jax_engine.pallas_kernels.numerics import ceil_div, round_up

Codes = Literal["int2", "int4", "int8", "fp8", "nf4", "fp4", "e2m1"]
Zeros = Literal["none", "point", "offset"]
Scales = Literal["float32", "e8m0", "e4m3"]
SCALE_TYPES = {"e8m0": ml_dtypes.float8_e8m0fnu, "e4m3": ml_dtypes.float8_e4m3fn}

# The values of bitsandbytes' two 4-bit types. Its FP4 is not the standard E2M1.
_FP4 = tuple(value / 12 for value in (0, 0.0625, 8, 12, 4, 6, 2, 3))
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
TABLES: dict[str, tuple[float, ...]] = {
    "nf4": (
        *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
    ),
    "fp4": (*_FP4, *(-value for value in _FP4)),
    "e2m1": (*_E2M1, *(-value for value in _E2M1)),
}


class CodedMatrix(NamedTuple):
    """A quantized matrix on the host: its codes, and its groups' scales and zeros."""

    codes: np.ndarray  # [outputs, inputs] uint8
    groups: np.ndarray  # [outputs, groups] uint32, or the bytes of 8-bit scales
    factors: np.ndarray | None = None  # [outputs, 1] float32, beside 8-bit scales

    @property
    def words(self) -> np.ndarray:  # [outputs, group_lines] uint32
        if self.factors is None:
            return self.groups
        padded = np.pad(self.groups.astype(np.uint8), [(0, 0), (0, -self.groups.shape[1] % 4)])
        columns = np.ascontiguousarray(padded), np.ascontiguousarray(self.factors, np.float32)
        return np.concatenate([each.view(np.uint32) for each in columns], axis=1)


@dataclass(frozen=True)
class Quantization:
    """A matrix's weight-only quantization: its type, group size and kind of zero point."""

    codes: Codes
    group_size: int | None = None  # A multiple of `per_word`. None makes each row one group.
    zeros: Zeros = "none"
    # The groups are consecutive only once the inputs are sorted, which is the caller's job.
    sorted_inputs: bool = False
    scales: Scales = "float32"

    @property
    def bits(self) -> int:
        return 4 if self.codes in TABLES else int(self.codes[-1])

    @property
    def has_factors(self) -> bool:
        return self.scales != "float32"

    @property
    def per_word(self) -> int:
        return 32 // self.bits

    def num_groups(self, inputs: int) -> int:
        return ceil_div(inputs, self.group_size or inputs)

    def group_lines(self, groups: int) -> int:
        """The words that an output has beside its codes."""
        return ceil_div(groups, 4) + 1 if self.has_factors else groups

    def depth(self, inputs: int) -> int:
        """`inputs`, padded to whole groups of whole words."""
        size = self.group_size or inputs
        return round_up(inputs, size if inputs > size else self.per_word)

    def group_words(self, scales: np.ndarray, zeros: np.ndarray | None = None) -> np.ndarray:
        """From scales and zero points or offsets, each [outputs, groups]."""
        if zeros is not None and self.zeros == "offset":
            high, low = (x.astype(ml_dtypes.bfloat16).view(np.uint16) for x in (scales, zeros))
            return high.astype(np.uint32) << 16 | low
        words = scales.astype(np.float32).view(np.uint32)
        if zeros is None:
            return words
        # A 16-bit scale has these bits to spare. A 32-bit one is rounded to free them.
        rounded = (words + np.uint32(1 << self.bits - 1)) >> self.bits << self.bits
        return rounded | zeros.astype(np.uint32)

    def coded(
        self, codes: np.ndarray, scales: np.ndarray, zeros: np.ndarray | None = None
    ) -> CodedMatrix:
        """From float scales. 8-bit ones are rounded, after each output's largest is taken out."""
        if not self.has_factors:
            return CodedMatrix(codes, self.group_words(scales, zeros))
        factors = abs(scales).max(axis=1, keepdims=True).astype(np.float32)
        small = (abs(scales) / factors).astype(SCALE_TYPES[self.scales])
        return CodedMatrix(codes, small.view(np.uint8), factors)

    def panel_shape(self, outputs: int, inputs: int, width: int) -> tuple[int, int, int]:
        """A panel is `width` outputs wide: their words of codes, and then their groups' words."""
        lines = self.depth(inputs) // self.per_word + self.group_lines(self.num_groups(inputs))
        return ceil_div(outputs, width), lines, width

    def pack(self, matrix: CodedMatrix, shape: tuple[int, ...]) -> np.ndarray:
        """Lays `matrix` out in `shape`. Any spare lines go before those of the groups."""
        panels, lines, width = shape
        outputs, groups = (words := matrix.words).shape
        rows = np.zeros((panels * width, lines), np.uint32)
        packed = pack_fields(matrix.codes, self.bits)
        rows.view(np.uint8)[:outputs, : packed.shape[1]] = packed
        rows[:outputs, lines - groups :] = words
        return rows.reshape(panels, width, lines).swapaxes(1, 2)


MXFP4 = Quantization("e2m1", 32, scales="e8m0")
NVFP4 = Quantization("e2m1", 16, scales="e4m3")


def pack_fields(codes: np.ndarray, bits: int) -> np.ndarray:
    """From [rows, fields] uint8 to [rows, bytes], lowest bits first. `bits` divides 8."""
    per_byte = 8 // bits
    packed = codes[:, ::per_byte].copy()
    for field in range(1, per_byte):
        later = codes[:, field::per_byte]
        packed[:, : later.shape[1]] |= later << field * bits
    return packed


def unpack_fields(words: np.ndarray, bits: int) -> np.ndarray:
    """From integers [rows, words] to [rows, fields] uint8. Each row is one stream of bits."""
    packed = np.ascontiguousarray(words).view(np.uint8)
    if 8 % bits:
        stream = np.unpackbits(packed, axis=1, bitorder="little")
        fields = stream.shape[1] // bits
        return sum(
            (stream[:, bit : fields * bits : bits] << bit for bit in range(bits)),
            np.zeros((len(packed), fields), np.uint8),
        )
    per_byte = 8 // bits
    codes = np.empty((len(packed), packed.shape[1] * per_byte), np.uint8)
    for field in range(per_byte):
        codes[:, field::per_byte] = packed >> field * bits & (1 << bits) - 1
    return codes
