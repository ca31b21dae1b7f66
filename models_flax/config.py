"""Typed reads from a config.json, with errors that name the key."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jax_engine.errors import ModelError


@dataclass(frozen=True)
class Config:
    """A key that is absent or null takes the default; with no default it is an error."""

    values: Mapping[str, Any]

    def size(self, key: str, default: int | None = None) -> int:
        value = self._get(key, default)
        return self._require(key, value, type(value) is int and value > 0, "a positive integer")

    def number(self, key: str, default: float | None = None) -> float:
        value = self._get(key, default)
        is_valid = type(value) in (int, float) and 0 < value < math.inf
        return float(self._require(key, value, is_valid, "a positive number"))

    def flag(self, key: str, default: bool) -> bool:
        value = self._get(key, default)
        return self._require(key, value, isinstance(value, bool), "true or false")

    def text(self, key: str, default: str) -> str:
        value = self._get(key, default)
        return self._require(key, value, isinstance(value, str), "a string")

    def section(self, key: str) -> Mapping[str, Any]:
        value = self._get(key, {})
        return self._require(key, value, isinstance(value, Mapping), "an object")

    def _get(self, key: str, default: Any) -> Any:
        value = self.values.get(key)
        if value is None and default is None:
            raise ModelError(f"config.json has no {key!r}")
        return default if value is None else value

    def _require(self, key: str, value: Any, is_valid: bool, expected: str) -> Any:
        if not is_valid:
            raise ModelError(f"{key!r} in config.json must be {expected}, not {value!r}")
        return value
