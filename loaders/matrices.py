"""A module's matrix [outputs, inputs], read a block at a time, whatever its format."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from jax_engine.errors import ModelError
from jax_engine.loaders.containers.tensors import FLOATS, Tensor, Tensors
from jax_engine.pallas_kernels.matmul.quantization import CodedMatrix, Quantization, unpack_fields
from jax_engine.pallas_kernels.numerics import ceil_div


class Matrix(ABC):
    """Reads blocks of one weight matrix, dense or quantized."""

    @abstractmethod
    def read(self, rows: slice, columns: slice) -> np.ndarray | CodedMatrix:
        """The columns are counted in sorted order, and start where a group does."""

    def order(self) -> np.ndarray | None:
        """The inputs in sorted order, unless they are in it already."""
        return None


@dataclass(frozen=True)
class ModuleTensors:
    """The tensors that make up one matrix."""

    tensors: Tensors
    name: str
    outputs: int
    inputs: int

    def has(self, part: str) -> bool:
        return f"{self.name}.{part}" in self.tensors

    def take(self, part: str, *shapes: tuple[int, ...], dtypes: Collection[str] = FLOATS) -> Tensor:
        return self.tensors.take(f"{self.name}.{part}", *shapes, dtypes=dtypes)

    def take_words(self, part: str, shape: tuple[int, ...]) -> Tensor:
        return self.take(part, shape, dtypes=["int32"])

    def take_bytes(self, part: str, dtype: str) -> Callable[[slice, slice], np.ndarray]:
        """A reader of int8 or FP8 codes. Our integer codes are offset, not two's complement."""
        tensor = self.take(part, (self.outputs, self.inputs), dtypes=[dtype])
        offset = 128 if dtype == "int8" else 0
        return lambda rows, columns: tensor[rows, columns].view(np.uint8) ^ offset

    def ignore(self, *parts: str) -> None:
        self.tensors.used.update(f"{self.name}.{part}" for part in parts)


@dataclass(frozen=True)
class DenseMatrix(Matrix):
    """An unquantized matrix."""

    tensor: Tensor
    is_transposed: bool = False

    def read(self, rows: slice, columns: slice) -> np.ndarray:
        return np.asarray(self.part(rows, columns))

    def part(self, rows: slice, columns: slice) -> Any:
        """The same, left where the tensor is."""
        if self.is_transposed:
            return self.tensor.part(columns, rows).T
        return self.tensor.part(rows, columns)


@dataclass(frozen=True)
class StoredCodes(Matrix):
    """A quantized matrix, as a format's decoder describes it."""

    module: ModuleTensors
    layout: Quantization
    codes: Callable[[slice, slice], np.ndarray]  # [rows, columns] uint8, in the file's order
    groups: Callable[[slice], np.ndarray]  # [rows, all groups] uint32
    group_index: Tensor | None = None  # [inputs]
    factors: Callable[[slice], np.ndarray] | None = None  # [rows, 1] float32, beside 8-bit scales

    def read(self, rows: slice, columns: slice) -> CodedMatrix:
        order = self.order()
        if order is None:
            codes = self.codes(rows, columns)
        else:
            codes = self.codes(rows, slice(0, self.module.inputs)).take(order[columns], axis=1)
        size = self.layout.group_size or self.module.inputs
        groups = slice(columns.start // size, ceil_div(columns.stop, size))
        return CodedMatrix(
            codes, self.groups(rows)[:, groups], self.factors(rows) if self.factors else None
        )

    def order(self) -> np.ndarray | None:
        if self.group_index is None or self.layout.group_size is None:
            return None
        index = self.group_index[()]
        order = np.argsort(index, kind="stable") if self.layout.sorted_inputs else None
        expected = np.arange(len(index)) // self.layout.group_size
        if not np.array_equal(index if order is None else index[order], expected):
            raise ModelError(
                f"the g_idx of {self.module.name} does not give the groups that config.json calls "
                "for: check its group_size, and its desc_act or actorder"
            )
        return order


def words_for(fields: int, bits: int) -> int:
    return ceil_div(fields * bits, 32)


def read_fields(read: Callable[[slice], np.ndarray], fields: slice, bits: int) -> np.ndarray:
    """Unpacks `fields` of each row, from the words [rows, words] that `read` gives for a range."""
    first = fields.start // 32  # Any 32 fields fill `bits` whole words.
    words = read(slice(first * bits, ceil_div(fields.stop, 32) * bits))
    return unpack_fields(words, bits)[:, fields.start - 32 * first : fields.stop - 32 * first]


def read_bytes(packed: Tensor, bits: int, rows: slice, columns: slice) -> np.ndarray:
    """Unpacks `columns` of each row, from uint8 [outputs, bytes]."""
    per_byte = 8 // bits
    own = packed[rows, columns.start // per_byte : ceil_div(columns.stop, per_byte)]
    fields = unpack_fields(own, bits)[:, columns.start % per_byte :]
    return fields[:, : columns.stop - columns.start]


def by_row(scales: Tensor, rows: slice, rows_in_block: int = 1) -> np.ndarray:
    """Scales [rows, groups] float32, from one in all, or from a row of them for each block."""
    if scales.shape in ((), (1,), (1, 1)):
        return np.full((rows.stop - rows.start, 1), scales[()].item(), np.float32)
    blocks = np.arange(rows.start, rows.stop) // rows_in_block
    own = scales[blocks[0] : blocks[-1] + 1].astype(np.float32)
    return own.reshape(len(own), -1)[blocks - blocks[0]]
