"""Reads the JSON files of a model folder."""

import json
from pathlib import Path, PurePosixPath
from typing import Any

from jax_engine.errors import ModelError


def read_json(path: Path) -> dict[str, Any]:
    if not isinstance(content := _parse(path), dict):
        raise ModelError(f"{path} must hold a JSON object")
    return content


def read_json_list(path: Path) -> list[dict[str, Any]]:
    content = _parse(path)
    if not isinstance(content, list) or not all(isinstance(each, dict) for each in content):
        raise ModelError(f"{path} must hold a list of JSON objects")
    return content


def check_inside(name: str, source: Path) -> str:
    """Returns `name`, a path that the JSON file `source` gives."""
    if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
        raise ModelError(f"{source} names {name}, which is outside the model's folder")
    return name


def _parse(path: Path) -> Any:
    try:
        # Given bytes, the parser also takes a byte-order mark and UTF-16, as Windows editors save.
        return json.loads(path.read_bytes())
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON: {error}") from error
