"""Writes a model as a self-contained Orbax checkpoint. docs/models.md describes the format."""

import contextlib
import functools
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jax_engine.errors import InvalidInputError, JaxEngineError, first_line, is_disk_full
from jax_engine.loaders.checkpoint import Contents
from jax_engine.loaders.containers.orbax import METADATA, open_orbax
from jax_engine.loaders.matrices import Matrix
from jax_engine.loaders.placement.blocks import pieces_of
from jax_engine.loaders.quantization import converted
from jax_engine.models_flax.decoder import Decoder
from jax_engine.models_flax.params.specs import MatrixSpec, Source
from jax_engine.pallas_kernels.matmul.quantization import Quantization

WEIGHTS_FOLDER = "weights"
# Tensors are saved in batches of about this size, so a model need not fit in memory.
BATCH_BYTES = 256 * 2**20
_CHUNK_BYTES = 2 * 2**20  # The least that a reader can fetch.

Modules = dict[str, tuple[Source, Quantization | None]]


def modules_of(model: Decoder) -> Modules:
    return {
        name: (source, param.kernel.quantization)
        for param in jax.tree.leaves(model)
        if isinstance(param, MatrixSpec)
        for source in param.sources
        for name in source.names
    }


def check_is_free(output: Path) -> None:
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise InvalidInputError(f"{output} already exists: name a new or empty folder")


@contextlib.contextmanager
def new_folder(output: Path) -> Iterator[Path]:
    """Yields a hidden folder, which becomes `output` only once all of it is on the disk."""
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(
            ".unfinished", f".{output.name}-", output.parent
        ) as hidden:
            folder = Path(hidden, "model")
            folder.mkdir()
            yield folder
            for path in [*folder.rglob("*"), folder]:
                _sync(path)
            check_is_free(output)
            folder.replace(output)
        _sync(output.parent)
    except JaxEngineError:
        raise
    except Exception as error:
        if is_disk_full(error):
            raise JaxEngineError(
                f"the disk is full at {output}, and nothing was written: free some space, or name "
                "a folder on another disk"
            ) from error
        if isinstance(error, OSError):
            raise InvalidInputError(f"cannot write {output}: {first_line(error)}") from error
        raise


def copy_files(source: Path, patterns: list[str], folder: Path) -> None:
    for path in (path for pattern in patterns for path in source.glob(pattern) if path.is_file()):
        target = folder / path.relative_to(source)
        target.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, target)


def write_config(folder: Path, config: dict[str, Any]) -> None:
    (folder / "config.json").write_text(json.dumps(config, indent=2, default=str) + "\n")


def write_weights(
    folder: Path,
    modules: Modules,
    contents: Contents,
    dtypes: Mapping[str, np.dtype],  # For dense matrices. The others stay as they are.
    threads: Executor,
    advance: Callable[[int], object],
) -> None:
    from orbax.checkpoint import v1 as orbax  # Takes a second, which loading does not need.

    context = orbax.Context()
    context.array.saving.use_compression = False
    context.array.saving.storage_options.chunk_byte_size = _CHUNK_BYTES
    vectors = contents.vectors.items()
    batch = {name: np.atleast_1d(tensor[()]).copy() for name, tensor in vectors if tensor}
    written: set[str] = set()
    with context, _no_orbax_logs(), _plain_path_to(folder) as link:
        path = link / WEIGHTS_FOLDER
        for number, (name, (source, layout)) in enumerate(modules.items(), 1):
            tensors = _encode(contents.matrices[name], source, layout, dtypes.get(name), threads)
            batch |= {f"{name}.{part}": values for part, values in tensors.items()}
            if number == len(modules) or sum(each.nbytes for each in batch.values()) > BATCH_BYTES:
                orbax.partial.save(path, batch)
                written, batch = written | batch.keys(), {}
            advance(1)
        orbax.partial.finalize(path)
    for marker in (folder / WEIGHTS_FOLDER).glob("commit_success.txt"):
        marker.write_text("")  # It names the temporary path.
    found = {name for tree in folder.rglob(METADATA) for name, _ in open_orbax(tree)}
    if found != written:
        raise JaxEngineError(f"Orbax did not write tensor {min(found ^ written)}: try upgrading it")


@contextlib.contextmanager
def _no_orbax_logs() -> Iterator[None]:
    """Orbax logs pages of tracebacks for an error that it then raises."""
    logger = logging.getLogger("absl")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


@contextlib.contextmanager
def _plain_path_to(folder: Path) -> Iterator[Path]:
    """Orbax reads its own path as a glob, and loses the data if it has brackets in it."""
    with tempfile.TemporaryDirectory() as temporary:
        link = Path(temporary, "model")
        link.symlink_to(folder.absolute())
        yield link


def _encode(
    matrix: Matrix,
    source: Source,
    layout: Quantization | None,
    dtype: np.dtype | None,
    threads: Executor,
) -> dict[str, np.ndarray]:
    outputs, inputs = source.shape
    if layout is None:
        dense = np.asarray(matrix.read(slice(0, outputs), slice(0, inputs)))
        dense = dense.T if source.form == "transposed" else dense
        return {"weight": np.array(dense, dtype, order="C")}
    encode = functools.partial(converted.encode, matrix, layout, inputs=inputs)
    pieces = list(threads.map(encode, pieces_of(outputs, inputs)))
    joined = {part: np.concatenate([piece[part] for piece in pieces]) for part in pieces[0]}
    return joined | converted.encode_order(matrix, layout)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
