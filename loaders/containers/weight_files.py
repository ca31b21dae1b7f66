"""Chooses which of a model's files hold its weights, and opens them."""

import itertools
import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from jax_engine.errors import ModelError
from jax_engine.loaders.containers.orbax import METADATA, open_orbax
from jax_engine.loaders.containers.pytorch import MapLocation, open_pytorch
from jax_engine.loaders.containers.safetensors import open_safetensors
from jax_engine.loaders.containers.streamed import StreamedFile
from jax_engine.loaders.containers.tensors import Tensors
from jax_engine.loaders.hub.json_files import check_inside, read_json
from jax_engine.loaders.hub.model_files import ModelFiles
from jax_engine.models_flax.config import Config

# For each load_format, the usual name of its one file, and the endings of files with other names.
_KINDS = {
    "safetensors": ("model.safetensors", (".safetensors",)),
    "pt": ("pytorch_model.bin", (".bin", ".pt", ".pth")),
}
# What trainers leave beside the weights.
_NOT_WEIGHTS = re.compile(r"adapter_model|optimizer|rng_state|scaler|scheduler|training_args")


def open_tensors(files: ModelFiles, load_format: str, location: MapLocation) -> Tensors:
    kind, names = _choose(files, [*_KINDS, "orbax"] if load_format == "auto" else [load_format])
    if kind == "pt":
        named = open_pytorch(files.fetch(names), location)
    elif kind == "orbax":
        named = open_orbax(files.fetch(names)[0])
    elif (bucket := files.bucket) is not None:
        named = itertools.chain.from_iterable(StreamedFile(bucket, n).tensors() for n in names)
    else:
        named = itertools.chain.from_iterable(map(open_safetensors, files.fetch(names)))
    tensors = Tensors()
    for name, tensor in named:
        tensors.add(name, tensor)
    return tensors


def _choose(files: ModelFiles, kinds: list[str]) -> tuple[str, list[str]]:
    if "safetensors" in kinds and (names := _names_in_config(files)):
        return "safetensors", names

    # Weights of the first kind that are all here need no question to the hub.
    here = files.names_here()
    names = _usual_names(kinds[0], files.folder, here)
    if names and set(names) <= set(here):
        return kinds[0], names

    present = files.names()
    for kind in kinds:
        if names := _usual_names(kind, files.folder, present) or _other_names(kind, present):
            return kind, names
    files.refuse_other_kinds(present)
    wanted = "safetensors, PyTorch or Orbax" if len(kinds) > 1 else kinds[0]
    raise ModelError(f"{files.name} has no weights in {wanted} format: check that it is complete")


def _names_in_config(files: ModelFiles) -> list[str]:
    path = files.folder / "config.json"
    config = Config(read_json(path) if path.exists() else {})
    if not (name := config.text("transformers_weights", "")):
        return []
    check_inside(name, path)
    return _names_in_index(*files.fetch([name])) if name.endswith(".index.json") else [name]


def _usual_names(kind: str, folder: Path, present: Collection[str]) -> list[str]:
    if kind not in _KINDS:
        return []
    single = _KINDS[kind][0]
    # Saving one file over a sharded checkpoint leaves the old index behind.
    if single in present:
        return [single]
    index = folder / f"{single}.index.json"
    return _names_in_index(index) if index.exists() else []


def _names_in_index(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ModelError(f"{index} has no 'weight_map'")
    return [check_inside(name, index) for name in sorted(set(map(str, weight_map.values())))]


def _other_names(kind: str, present: Collection[str]) -> list[str]:
    if kind in _KINDS:
        names = (name for name in present if name.endswith(_KINDS[kind][1]) and "/" not in name)
        return sorted(name for name in names if not _NOT_WEIGHTS.match(name))
    trees = sorted(name for name in present if PurePosixPath(name).name == METADATA)
    if len(trees) > 1:
        raise ModelError(f"there are several Orbax checkpoints ({', '.join(trees)}): keep one")
    if not trees:
        return []
    inside = (name for name in present if name.startswith(trees[0].removesuffix(METADATA)))
    return [trees[0], *sorted(set(inside) - {trees[0]})]
