"""Families from outside the package. docs/own-models.md describes this public interface."""

import copy
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from importlib import metadata
from typing import Any

from jax_engine.errors import InvalidInputError, ModelError, first_line
from jax_engine.models_flax.config import Config
from jax_engine.models_flax.own_layer import LayerBuilder, OwnLayer, OwnLayerSpec
from jax_engine.models_flax.spec import ModelSpec
from jax_engine.utils import checks

ENTRY_POINTS = "jax_engine.models"
# The fields of `Names` that a family may set.
_SINGLE_NAMES = (
    *("head", "embedding", "final_norm", "layer"),
    *("attention_norm", "attention_out", "mlp_norm", "down"),
)
_NAME_LISTS = {"qkv": (1, 3), "gate_up": (1, 2), "unused": None}  # With the lengths that fit.

_registered: dict[str, "ModelFamily"] = {}


@dataclass(frozen=True, kw_only=True)
class ModelFamily:
    """A model, described by how it differs from a built-in one."""

    base: str  # That one's architecture, such as "LlamaForCausalLM".
    # From this model's config.json to one that the base can read.
    config: Callable[[dict[str, Any]], Mapping[str, Any]] | None = None
    names: Mapping[str, str | tuple[str, ...]] = field(default_factory=dict)
    # Makes a Flax NNX module in place of each of the base's layers.
    layer: Callable[[dict[str, Any], LayerBuilder], Any] | None = None

    def __post_init__(self) -> None:
        checks.nonempty_text("base", self.base)
        for name in ("config", "layer"):
            if not (getattr(self, name) is None or callable(getattr(self, name))):
                checks.refuse(name, "a function or a class", getattr(self, name))
        if not isinstance(self.names, Mapping):
            checks.refuse("names", "a dictionary", self.names)
        object.__setattr__(self, "names", {k: _checked_name(k, v) for k, v in self.names.items()})


def register_model(architecture: str, family: ModelFamily) -> None:
    """Loads the checkpoints whose config.json names `architecture` as `family`, from now on."""
    if not isinstance(family, ModelFamily):
        checks.refuse("family", "a ModelFamily", family)
    _registered[checks.nonempty_text("architecture", architecture)] = family


def is_registered(architecture: str) -> bool:
    return architecture in _registered


def find(architecture: str, *, is_built_in: bool) -> ModelFamily | None:
    """An installed package is asked only for an architecture that is otherwise unknown."""
    if is_registered(architecture) or is_built_in:
        return _registered.get(architecture)
    for entry in metadata.entry_points(group=ENTRY_POINTS, name=architecture):
        try:
            register_model(architecture, entry.load())
        except Exception as error:  # An import can raise anything.
            raise ModelError(
                f"the entry point {entry.value} for {architecture} failed: {first_line(error)}"
            ) from error
    return _registered.get(architecture)


def translate(family: ModelFamily, values: Mapping[str, Any]) -> dict[str, Any]:
    translated = values if family.config is None else family.config(copy.deepcopy(dict(values)))
    if not isinstance(translated, Mapping):
        checks.refuse("what a ModelFamily's config returns", "a dictionary", translated)
    return {**translated, "architectures": [family.base]}


def customize(family: ModelFamily, spec: ModelSpec, config: Config) -> ModelSpec:
    names: dict[str, Any] = dict(family.names)
    names["unused"] = (*spec.names.unused, *names.get("unused", ()))
    spec = replace(spec, names=replace(spec.names, **names))
    if family.layer is None:
        return spec
    own: dict[str, Any] = {"make": family.layer, "config": json.dumps(config.values, default=str)}
    kept = ("mixer", "mlp", "rope", "window", "kv_layer")
    layers = (
        OwnLayerSpec(module=OwnLayer, **own, **{key: getattr(layer, key) for key in kept})
        for layer in spec.layers
    )
    return replace(spec, layers=tuple(layers))


def _checked_name(key: str, value: Any) -> str | tuple[str, ...]:
    label = f"names[{key!r}]"
    if checks.one_of(*_SINGLE_NAMES, *_NAME_LISTS)("a key of names", key) in _SINGLE_NAMES:
        if key == "layer" and not checks.text(label, value).endswith("{}."):
            checks.refuse(label, "like 'layers.{}.'", value)
        return checks.nonempty_text(label, value)
    names = tuple(
        checks.list_of(checks.nonempty_text)(label, [value] if isinstance(value, str) else value)
    )
    if (lengths := _NAME_LISTS[key]) and len(names) not in lengths:
        raise InvalidInputError(f"{label} must have {lengths[0]} or {lengths[1]} names")
    try:
        re.compile("|".join(names) if key == "unused" else "")
    except re.error:
        checks.refuse(label, "regular expressions", value)
    return names
