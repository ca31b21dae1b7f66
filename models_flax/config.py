"""Typed reads from a config.json, with errors that name the key."""

import math
import reprlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from jax_engine.errors import ModelError


@dataclass(frozen=True)
class Config:
    """A JSON object, read by type. An absent or null key takes the default, if there is one."""

    values: Mapping[str, Any]
    file: str = "config.json"

    def with_defaults(self, **defaults: Any) -> "Config":
        """These fill only the keys that are absent, because null often means "off"."""
        return Config({**defaults, **self.values}, self.file)

    def size(self, key: str, default: int | None = None) -> int:
        return self._read(key, default, "a positive integer", lambda x: type(x) is int and x > 0)

    def count(self, key: str, default: int = 0) -> int:
        return self._read(key, default, "a whole number", lambda x: type(x) is int and x >= 0)

    def number(self, key: str, default: float | None = None) -> float:
        return float(self._read(key, default, "a positive number", _is_positive))

    def optional_number(self, key: str) -> float | None:
        return self.number(key) if self.values.get(key) else None

    def numbers(self, key: str, length: int) -> list[float]:
        def is_valid(x: Any) -> bool:
            return isinstance(x, list) and len(x) == length and all(map(_is_positive, x))

        return self._read(key, None, f"a list of {length} positive numbers", is_valid)

    def flag(self, key: str, default: bool) -> bool:
        return self._read(key, default, "true or false", lambda x: isinstance(x, bool))

    def text(self, key: str, default: str | None = None) -> str:
        return self._read(key, default, "a string", lambda x: isinstance(x, str))

    def choice(self, key: str, supported: Collection[Any], default: Any = None) -> Any:
        value = self._get(key, default)
        if not any(value == each and type(value) is type(each) for each in supported):
            raise ModelError(
                f"{key} {reprlib.repr(value)} in {self.file} is not supported; these are: "
                + ", ".join(map(str, supported))
            )
        return value

    def items(self, key: str, kind: type = str) -> list[Any]:
        def is_valid(value: Any) -> bool:
            return isinstance(value, list | tuple) and all(isinstance(x, kind) for x in value)

        return list(self._read(key, [], f"a list of {kind.__name__}", is_valid))

    def section(self, key: str) -> Mapping[str, Any]:
        return self._read(key, {}, "an object", lambda x: isinstance(x, Mapping))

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

    def _read(self, key: str, default: Any, expected: str, is_valid: Callable[[Any], bool]) -> Any:
        if not is_valid(value := self._get(key, default)):
            raise ModelError(
                f"{key!r} in {self.file} must be {expected}, not {reprlib.repr(value)}"
            )
        return value


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < math.inf
