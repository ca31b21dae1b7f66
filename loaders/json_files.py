"""Reads the JSON files of a model folder."""

import json
from pathlib import Path
from typing import Any

from jax_engine.errors import ModelError


def read_json(path: Path) -> dict[str, Any]:
    try:
        # Given bytes, the parser also takes a byte-order mark and UTF-16, as Windows editors save.
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise ModelError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ModelError(f"{path} must hold a JSON object")
    return content
