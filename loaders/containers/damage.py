"""Explains why a weight file cannot be read."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from jax_engine.errors import JaxEngineError, ModelError, first_line, is_out_of_memory


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """The libraries raise many types for a damaged file, plain `Exception` among them."""
    try:
        yield
    except Exception as error:
        if isinstance(error, JaxEngineError) or is_out_of_memory(error):
            raise
        raise ModelError(_diagnose(path, error)) from error


def _diagnose(path: Path, error: Exception) -> str:
    try:
        with (path / "manifest.ocdbt" if path.is_dir() else path).open("rb") as file:
            start = file.read(64)
    except FileNotFoundError as missing:
        return f"the weight file {missing.filename} is missing: fetch it again"
    except OSError as obstacle:
        return f"cannot read {path}: {obstacle.strerror}"
    if start.startswith(b"version https://git-lfs"):
        return f"{path} is a Git LFS pointer: run `git lfs pull`"
    return f"{path} is truncated or damaged ({first_line(error)[:200]}): fetch it again"
