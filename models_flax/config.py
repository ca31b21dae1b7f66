"""Typed reads from a config.json, with errors that name the key."""

import math
import reprlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from jax_engine.errors import ModelError


@dataclass(frozen=True)
class Config:
    """A key that is absent or null takes the default; with no default it is an error."""

    values: Mapping[str, Any]
    file: str = "config.json"

    def with_defaults(self, **defaults: Any) -> "Config":
        """These fill only the keys that are absent, because null often means "off"."""
        return Config({**defaults, **self.values}, self.file)

    def size(self, key: str, default: int | None = None) -> int:
        value = self._get(key, default)
        return self._require(key, value, type(value) is int and value > 0, "a positive integer")

    def count(self, key: str, default: int = 0) -> int:
        value = self._get(key, default)
        return self._require(key, value, type(value) is int and value >= 0, "a whole number")

    def number(self, key: str, default: float | None = None) -> float:
        value = self._get(key, default)
        return float(self._require(key, value, _is_positive(value), "a positive number"))

    def optional_number(self, key: str) -> float | None:
        return self.number(key) if self.values.get(key) else None

    def numbers(self, key: str, length: int) -> list[float]:
        value = self._get(key, None)
        is_valid = (
            isinstance(value, list) and len(value) == length and all(map(_is_positive, value))
        )
        return self._require(key, value, is_valid, f"a list of {length} positive numbers")

    def flag(self, key: str, default: bool) -> bool:
        value = self._get(key, default)
        return self._require(key, value, isinstance(value, bool), "true or false")

    def text(self, key: str, default: str | None = None) -> str:
        value = self._get(key, default)
        return self._require(key, value, isinstance(value, str), "a string")

    def choice(self, key: str, supported: Collection[Any], default: Any = None) -> Any:
        value = self._get(key, default)
        if not any(value == each and type(value) is type(each) for each in supported):
            raise ModelError(
                f"{key} {reprlib.repr(value)} in {self.file} is not supported; these are: "
                + ", ".join(map(str, supported))
            )
        return value

    def items(self, key: str, kind: type = str) -> list[Any]:
        value = self._get(key, [])
        is_valid = isinstance(value, list | tuple) and all(isinstance(x, kind) for x in value)
        return list(self._require(key, value, is_valid, f"a list of {kind.__name__}"))

    def section(self, key: str) -> Mapping[str, Any]:
        value = self._get(key, {})
        return self._require(key, value, isinstance(value, Mapping), "an object")

    def refuse(self, *keys: str) -> None:
        """Settings that must be off."""
        for key in keys:
            if value := self.values.get(key):
                raise ModelError(f"{key} {reprlib.repr(value)} in {self.file} is not supported")

    def _get(self, key: str, default: Any) -> Any:
        value = self.values.get(key)
        if value is None and default is None:
            raise ModelError(f"{self.file} has no {key!r}")
        return default if value is None else value

    def _require(self, key: str, value: Any, is_valid: bool, expected: str) -> Any:
        if not is_valid:
            raise ModelError(
                f"{key!r} in {self.file} must be {expected}, not {reprlib.repr(value)}"
            )
        return value


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < math.inf
