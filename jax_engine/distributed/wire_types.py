"""The types that may cross between hosts, beside MessagePack's own.

Each is split into a list of parts that ends with its name, and is built again from those parts.
This runs for every step, and so for every mask and logprob in it.
"""

import dataclasses
import operator
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jax_engine import outputs
from jax_engine.programs.base import ProgramKey
from jax_engine.sampling.slot_tables import SlotEntries
from jax_engine.scheduler.runner_interface import TokenMask

NAMED_TUPLES = (ProgramKey, SlotEntries, TokenMask)
DATACLASSES = (
    *(outputs.RequestOutput, outputs.CompletionOutput, outputs.Logprob),
    *(outputs.PoolingRequestOutput, outputs.PoolingOutput, outputs.ForwardOutput),
)
_NUMBERS = [np.dtype(code) for code in "?bhilqBHILQefd"]
_DTYPES = {each.str: each for each in _NUMBERS}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_MANY_IDS = 32


class _Ids(NamedTuple):
    """A long list of token ids. A stream repeats its prompt's, and as bytes they cost half."""

    data: bytes


def _split_array(array: np.ndarray | np.generic) -> list[Any]:
    if (dtype := _DTYPE_NAMES.get(array.dtype)) is None:
        raise TypeError(f"an array of {array.dtype} cannot be sent between hosts")
    name = "ndarray" if isinstance(array, np.ndarray) else "scalar"
    return [dtype, array.tobytes(), *array.shape, name]


def _build_array(dtype: str, data: bytes, *shape: int) -> np.ndarray:
    # A copy, because a caller may write to an output.
    return np.frombuffer(data, _DTYPES[dtype]).reshape(shape).copy()


def _tuple_splitter(kind: type) -> Callable[[Any], list[Any]]:
    name = kind.__name__
    return lambda value: [*value, name]


def _dataclass_splitter(kind: type) -> Callable[[Any], list[Any]]:
    fields, name = dataclasses.fields(kind), kind.__name__
    values_of = operator.attrgetter(*(field.name for field in fields))
    if len(fields) == 1:
        return lambda value: [values_of(value), name]
    id_places = [place for place, field in enumerate(fields) if field.type == list[int]]

    def split(value: Any) -> list[Any]:
        parts = [*values_of(value), name]
        for place in id_places:
            if len(ids := parts[place]) >= _MANY_IDS:
                parts[place] = _Ids(struct.pack(f"<{len(ids)}i", *ids))
        return parts

    return split


def _dataclass_builder(kind: type) -> Callable[..., Any]:
    fields = dataclasses.fields(kind)
    if not any(field.kw_only for field in fields):
        return kind
    names = [field.name for field in fields]

    def build(*parts: Any) -> Any:
        if len(parts) != len(names):
            raise ValueError(f"{kind.__name__} has {len(names)} fields, not {len(parts)}")
        value: Any = object.__new__(kind)  # A call with keywords takes twice as long.
        value.__dict__ = dict(zip(names, parts))  # noqa: B905
        return value

    return build


SPLITTERS: dict[type, Callable[[Any], list[Any]]] = {
    **{kind: _tuple_splitter(kind) for kind in (tuple, _Ids, *NAMED_TUPLES)},
    **{kind: _dataclass_splitter(kind) for kind in DATACLASSES},
    **dict.fromkeys((np.ndarray, *(each.type for each in _NUMBERS)), _split_array),
    int: lambda value: [hex(value), "int"],  # Only one of more than 64 bits, as a seed may be.
}
BUILDERS: dict[str, Callable[..., Any]] = {
    **{kind.__name__: kind for kind in NAMED_TUPLES},
    **{kind.__name__: _dataclass_builder(kind) for kind in DATACLASSES},
    "tuple": lambda *items: items,
    "_Ids": lambda data: np.frombuffer(data, "<i4").tolist(),
    "ndarray": _build_array,
    "scalar": lambda dtype, data: _build_array(dtype, data)[()],
    "int": lambda digits: int(digits, 16),
}
