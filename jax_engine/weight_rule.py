"""Describes how a trainer names and lays out a model's weights."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from jax_engine.errors import InvalidInputError
from jax_engine.utils import checks

KNOWN_MAPPINGS = ("flax", "tunix", "maxtext")
FIELD = re.compile(r"\{(\w*)\}")


@dataclass(frozen=True)
class WeightRule:
    """Turns the trainer's array `source` into the tensor `target` of a Hugging Face checkpoint.

    `source` is the end of the array's name. In both, `{layer}` and `{expert}` stand for numbers,
    and `{name}` for any part of a name. Several sources are joined, and several targets are split,
    along their outputs.

    `axes` has a letter for each axis of the source: `o` for outputs, `i` for inputs, `l` for
    layers, `e` for experts, and `s` for one that runs over the targets. So a `Linear`'s kernel is
    "io", and one that is [inputs, heads, head_dim] is "ioo". An embedding is "oi".

    `transform` changes the values. It gets pieces of the source, which have all of its axes and
    are whole along the second and later axes of `o` and of `i`.
    """

    source: str | tuple[str, ...]
    target: str | tuple[str, ...]
    axes: str
    transform: Callable[[Any], Any] | None = None

    def __post_init__(self) -> None:
        if not re.fullmatch(r"(?!.*([les]).*\1)[oiles]*o[oiles]*", checks.text("axes", self.axes)):
            checks.refuse("axes", "made of o, i, and at most one each of l, e and s", self.axes)
        if self.transform is not None and not callable(self.transform):
            checks.refuse("transform", "a function", self.transform)
        stacked = {field for field in ("layer", "expert") if field[0] in self.axes}
        if len(self.sources) > 1 and len(self.targets) > 1:
            raise InvalidInputError("a rule has several sources or several targets, and not both")
        for source in self.sources:
            fields = FIELD.findall(source)
            if len(fields) != len(set(fields) & ({"layer", "expert", "name"} - stacked)):
                raise InvalidInputError(
                    f"{source!r} may have {{layer}}, {{expert}} and {{name}} once each, and none "
                    "that `axes` has"
                )
            for target in self.targets:
                if set(FIELD.findall(target)) != {*fields, *stacked}:
                    raise InvalidInputError(
                        f"{target!r} must have the fields of {source!r}, and those of its axes"
                    )

    @property
    def sources(self) -> list[str]:
        return _names("source", self.source)

    @property
    def targets(self) -> list[str]:
        return _names("target", self.target)


# The name of a known mapping, or a list of rules and such names. The first rule that fits is used.
WeightMapping = str | Sequence[WeightRule | str]


def check_mapping(name: str, value: Any) -> list[WeightRule | str]:
    def check(name: str, item: Any) -> WeightRule | str:
        return item if isinstance(item, WeightRule) else checks.one_of(*KNOWN_MAPPINGS)(name, item)

    return checks.list_of(check)(name, [value] if isinstance(value, str | WeightRule) else value)


def _names(name: str, value: Any) -> list[str]:
    given = list(value) if isinstance(value, tuple | list) and value else [value]
    return [checks.nonempty_text(name, each) for each in given]
