"""From a model's name to its spec, and then to its checkpoint."""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from jax_engine.errors import ModelError
from jax_engine.loaders import known_mappings
from jax_engine.loaders.checkpoint import Checkpoint, StoredCheckpoint
from jax_engine.loaders.containers.pytorch import MapLocation
from jax_engine.loaders.containers.weight_files import open_tensors
from jax_engine.loaders.draft_heads import prepare_head
from jax_engine.loaders.dummy import DummyCheckpoint
from jax_engine.loaders.hub.model_files import ModelFiles
from jax_engine.loaders.joint import joint_spec, split_name
from jax_engine.loaders.latent import split_heads
from jax_engine.loaders.lora import Adapter
from jax_engine.loaders.mapping import Mapper
from jax_engine.loaders.naming import locate, unwrap
from jax_engine.loaders.pooler_tensors import add_dense_modules, locate_pooler
from jax_engine.loaders.quantization import read_scheme
from jax_engine.loaders.quantization.scheme import Scheme
from jax_engine.loaders.vision import tower_tensors
from jax_engine.models_flax.config import Config
from jax_engine.models_flax.context import Layouts
from jax_engine.models_flax.drafters.registry import read_drafter
from jax_engine.models_flax.registry import read_spec
from jax_engine.models_flax.spec import ModelSpec, VisionSpec
from jax_engine.models_flax.vision.registry import read_vision
from jax_engine.pallas_kernels.matmul.quantization import Quantization
from jax_engine.weight_rule import WeightRule

# A converted checkpoint's config.json has its format's version under this key.
FORMAT_KEY = "jax_engine_format"
FORMAT_VERSION = 2
# In memory, a config has its drafter's method, config and quantization, and its image processor's
# settings, under these keys.
DRAFTER_KEY, PROCESSOR_KEY = "jax_engine_drafter", "jax_engine_image_processor"


@dataclass(frozen=True)
class ModelDescription:
    """What config.json and the `quantization` option say of a model. No weight is needed."""

    config: dict[str, Any]
    quantization: str | None
    reader: Callable[[Mapping[str, Any]], ModelSpec] = read_spec

    def __post_init__(self) -> None:
        if (version := Config(self.config).size(FORMAT_KEY, 1)) > FORMAT_VERSION:
            raise ModelError(
                f"the checkpoint is in format {version}, and this release of jax-engine reads "
                f"formats up to {FORMAT_VERSION}: upgrade it"
            )

    @functools.cached_property
    def spec(self) -> ModelSpec:
        parts = {"drafter": self.drafter and self.drafter.spec, "vision": self.vision}
        return joint_spec(self._own_spec, **{name: each for name, each in parts.items() if each})

    @functools.cached_property
    def vision(self) -> VisionSpec | None:
        if (processor := self.config.get(PROCESSOR_KEY)) is None:
            return None
        return read_vision(self.config, self._own_spec, processor)

    @functools.cached_property
    def drafter(self) -> "ModelDescription | None":
        if (own := self.config.get(DRAFTER_KEY)) is None:
            return None
        reader = functools.partial(read_drafter, own["method"], self._own_spec)
        if own["method"] == "mtp":
            return ModelDescription(without_parts(self.config), self.quantization, reader)
        return ModelDescription(own["config"], own["quantization"], reader)

    @functools.cached_property
    def scheme(self) -> Scheme | None:
        return read_scheme(self.config, self._own_spec, self.quantization)

    @functools.cached_property
    def layout(self) -> Layouts:
        def layout(name: str) -> Quantization | None:
            part, own = split_name(name)
            if part == "drafter" and self.drafter is not None:
                return self.drafter.layout(own)
            return self.scheme.expected_layout(own) if self.scheme and not part else None

        return functools.cache(layout)

    @functools.cached_property
    def _own_spec(self) -> ModelSpec:
        return self.reader(self.config)

    def open(
        self,
        files: ModelFiles,
        modules_files: ModelFiles,  # Those with sentence-transformers' modules.
        load_format: str,
        location: MapLocation,
        token_id: Callable[[str], int],
        adapter: Adapter | None,
        mapping: Iterable[WeightRule | str] = (),
    ) -> Checkpoint:
        """Without its drafter and its tower."""
        if load_format == "dummy":
            return DummyCheckpoint(self._own_spec, self.layout)
        tensors = open_tensors(files, load_format, location)
        if rules := known_mappings.resolve(mapping, self.config):
            tensors = Mapper(self._own_spec, rules)(tensors.by_name.items())
        if FORMAT_KEY not in self.config:  # A converted one lists its modules by their names.
            unwrap(tensors)
        if self.scheme is not None:
            self.scheme.prepare(tensors)
        spec = locate(prepare_head(self._own_spec, tensors), tensors)
        if adapter is not None:
            spec = adapter.merge_into(spec, tensors, location)
        if spec.pooler is not None:
            add_dense_modules(spec.pooler, tensors, modules_files, location)
            spec = locate_pooler(spec, tensors, token_id)
        scheme = read_scheme(self.config, spec, self.quantization)
        split_heads(spec, tensors, scheme, whole=True)
        return StoredCheckpoint(spec, tensors, scheme, may_hold_more=True)

    def open_tower(self, files: ModelFiles, load_format: str, location: MapLocation) -> Checkpoint:
        assert self.vision is not None
        if load_format == "dummy":
            return DummyCheckpoint(self.vision, lambda _: None)
        named = open_tensors(files, load_format, location).by_name.items()
        return StoredCheckpoint(self.vision, tower_tensors(self.vision, named), self.scheme)


def without_parts(config: Mapping[str, Any]) -> dict[str, Any]:
    return {key: each for key, each in config.items() if key not in (DRAFTER_KEY, PROCESSOR_KEY)}


def overridden(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    merged = {**config, **overrides}
    if "text_config" in overrides:  # Its other keys would silently fall back to the defaults.
        sections = (Config(each).section("text_config") for each in (config, overrides))
        merged["text_config"] = {key: value for each in sections for key, value in each.items()}
    return merged
