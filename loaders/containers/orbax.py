"""Orbax checkpoints. A tensor's name is its path in the tree, joined with dots.

They are read through TensorStore, Orbax's own storage, which can read a part of an array.
"""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jax_engine.loaders.containers.tensors import Tensor, reading
from jax_engine.loaders.hub.json_files import read_json

METADATA = "_METADATA"


def open_orbax(metadata_path: Path) -> Iterator[tuple[str, Tensor]]:
    import tensorstore

    folder = metadata_path.parent.absolute()
    with reading(folder):
        metadata = read_json(metadata_path)
        store: dict[str, Any] = {"driver": "file", "path": f"{folder}/"}
        if metadata.get("use_ocdbt", (folder / "manifest.ocdbt").exists()):
            store = {"driver": "ocdbt", "base": store}
        root = tensorstore.KvStore.open(store).result()
        names = [
            ".".join(str(part["key"]) for part in entry["key_metadata"])
            for entry in metadata["tree_metadata"].values()
            if entry["value_metadata"]["value_type"] in ("jax.Array", "np.ndarray")
        ]
        # A chunk that is lost must be an error, and not a block of zeros.
        spec = {
            "driver": "zarr3" if metadata.get("use_zarr3") else "zarr",
            "fill_missing_data_reads": not metadata.get("store_array_data_equal_to_fill_value"),
        }
        opening = [tensorstore.open(spec, kvstore=root / f"{name}/", read=True) for name in names]
        arrays = [future.result() for future in opening]
    for name, array in zip(names, arrays, strict=True):
        read = functools.partial(_read, folder, array)
        yield name, Tensor(array.shape, array.dtype.name, folder, read)


def _read(folder: Path, array: Any, index: tuple[slice, ...]) -> np.ndarray:
    with reading(folder):
        return array[index].read().result()
