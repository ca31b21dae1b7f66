"""A vision tower's tensors and its image processor's settings."""

import dataclasses
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jax_engine.errors import ModelError
from jax_engine.loaders import naming
from jax_engine.loaders.containers.tensors import Tensor, Tensors
from jax_engine.loaders.hub.json_files import read_json
from jax_engine.models_flax.config import Config
from jax_engine.models_flax.spec import VisionSpec

_RENAMES = {
    "vision_tower.vision_model.": "vision_tower.",
    "mm_input_projection_weight": "mm_input_projection.weight",
    "position_embedding_table": "position_embedding_table.weight",
}
_UNUSED = re.compile(r"\w+\.head\.|.*(position_ids|inv_freq)$")


def read_processor_settings(folder: Path) -> dict[str, Any]:
    path = folder / "processor_config.json"
    if path.exists() and (own := Config(read_json(path), path.name).section("image_processor")):
        return dict(own)
    if not (path := folder / "preprocessor_config.json").exists():
        raise ModelError(f"the model has no {path.name}")
    return read_json(path)


def tower_tensors(spec: VisionSpec, named: Iterable[tuple[str, Tensor]]) -> Tensors:
    """Those that are the tower's, by its spec's names, with convolutions as matrices."""
    inside, tensors = re.compile(rf"(?:^|\.)((?:{'|'.join(spec.modules)})\..*)"), Tensors()
    for whole, tensor in named:
        if (match := inside.search(naming.unwrapped(whole))) is None:
            continue
        name, shape = match[1], tensor.shape
        for old, new in _RENAMES.items():
            name = name.replace(old, new)
        if len(shape) > 2:
            rows = math.prod(shape[:-1]) if "position" in name else shape[0]
            tensor = _reshaped(tensor, (rows, math.prod(shape) // max(rows, 1)))
        if not _UNUSED.match(name):
            tensors.add(name, tensor if shape else _reshaped(tensor, (1,)))
    return tensors


def _reshaped(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    def read(index: tuple[slice, ...]) -> Any:
        return tensor[()].reshape(shape)[index]

    return dataclasses.replace(tensor, shape=shape, read=read, is_on_device=False)
