"""Checks of users' values. Each takes a name and a value, and returns the value in plain form."""

import dataclasses
import math
import numbers
import os
import reprlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn, TypeVar

from jax_engine.errors import InvalidInputError

T = TypeVar("T")
Check = Callable[[str, Any], T]


def refuse(name: str, expected: str, value: object) -> NoReturn:
    shown = " ".join(reprlib.repr(value).splitlines())
    raise InvalidInputError(f"{name} must be {expected}, not {shown}")


def integer(low: float = -math.inf) -> Check[int]:
    def check(name: str, value: Any) -> int:
        # The second test is slow, and most values skip it.
        if type(value) is not int and (
            isinstance(value, bool) or not isinstance(value, numbers.Integral)
        ):
            refuse(name, "an integer", value)
        if int(value) < low:
            refuse(name, f"at least {low}", value)
        return int(value)

    return check


def number(low: float, high: float, *, open_below: bool = False) -> Check[float]:
    def check(name: str, value: Any) -> float:
        is_real = isinstance(value, numbers.Real) and not isinstance(value, bool)
        if not (is_real and low <= value <= high) or (open_below and value == low):
            refuse(name, f"a number in {'(' if open_below else '['}{low:g}, {high:g}]", value)
        return float(value)

    return check


def token_limit(name: str, value: Any) -> int:
    if integer(-1)(name, value) == 0:
        refuse(name, "at least 1, or -1 for max_model_len", value)
    return int(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        refuse(name, "True or False", value)
    return value


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        refuse(name, "a string", value)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InvalidInputError(
            f"{name} is not valid Unicode: character {error.start} is a lone surrogate"
        ) from None
    return value


def nonempty_text(name: str, value: Any) -> str:
    if not text(name, value):
        refuse(name, "a string that is not empty", value)
    return value


def path(name: str, value: Any) -> str:
    return nonempty_text(name, os.fspath(value) if isinstance(value, os.PathLike) else value)


def mapping(name: str, value: Any) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        refuse(name, "a dictionary", value)
    return dict(value)


def one_of(*choices: str) -> Check[str]:
    def check(name: str, value: Any) -> str:
        if not isinstance(value, str) or value not in choices:
            refuse(name, f"one of {', '.join(map(repr, choices))}", value)
        return value

    return check


def list_of(check_item: Check[T]) -> Check[list[T]]:
    def check(name: str, value: Any) -> list[T]:
        items = value.tolist() if hasattr(value, "tolist") else value
        if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
            refuse(name, "a list", value)
        return [check_item(f"{name}[{index}]", item) for index, item in enumerate(items)]

    return check


def token_ids(name: str, value: Any) -> list[int]:
    if type(value) is list and set(map(type, value)) <= {int}:  # The fast path.
        return list(value)
    return list_of(integer())(name, value)


def optional(check: Check[T]) -> Check[T | None]:
    return lambda name, value: None if value is None else check(name, value)


def checked(default: Any, check: Check[Any], *, secret: bool = False, **metadata: Any) -> Any:
    """A dataclass field for `check_fields`. If its default is None, it is optional."""
    check = optional(check) if default is None else check
    return dataclasses.field(default=default, repr=not secret, metadata={"check": check} | metadata)


def check_fields(params: Any) -> None:
    """Replaces each value with its checked form, even in a frozen dataclass."""
    for field in dataclasses.fields(params):
        if check := field.metadata.get("check"):
            object.__setattr__(params, field.name, check(field.name, getattr(params, field.name)))


def in_vocabulary(name: str, ids: Iterable[int], vocab_size: int) -> None:
    """JAX clamps an index that is out of range, so this is the only guard."""
    for token in ids:
        if not 0 <= token < vocab_size:
            raise InvalidInputError(
                f"{name} has token id {token}, outside the vocabulary (0 to {vocab_size - 1})"
            )
