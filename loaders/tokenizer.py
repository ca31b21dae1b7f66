"""Loads a tokenizer."""

import contextlib
import json
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from jax_engine.errors import ModelError, first_line
from jax_engine.loaders.json_files import read_json
from jax_engine.loaders.model_files import ModelFiles

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")


def require_tokenizer_files(files: ModelFiles) -> None:
    # Given none of these, transformers makes up a tokenizer with an empty vocabulary.
    if not any((files.folder / name).exists() for name in _VOCABULARY_FILES):
        raise ModelError(
            f"{files.name} has no tokenizer.json: name another `tokenizer`, "
            "or set `skip_tokenizer_init` and pass token ids"
        )


def load_tokenizer(files: ModelFiles) -> "PreTrainedTokenizerBase":
    require_tokenizer_files(files)
    logging.getLogger("transformers").addFilter(_is_not_about_missing_torch)
    try:
        from transformers import AutoTokenizer  # Takes seconds, and not every caller needs it.
    finally:
        logging.getLogger("transformers").removeFilter(_is_not_about_missing_torch)

    try:
        with _in_plain_utf8(files.folder) as folder:
            return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # The tokenizers library raises plain Exception.
        for path in sorted(files.folder.glob("*token*.json")):
            read_json(path)  # Names the file, if it is one that is damaged.
        raise ModelError(
            f"cannot load the tokenizer in {files.folder}: {first_line(error)}"
        ) from error


def _is_not_about_missing_torch(record: logging.LogRecord) -> bool:
    """On import, transformers says that "models won't be available". Ours are."""
    return "PyTorch was not found" not in record.getMessage()


@contextlib.contextmanager
def _in_plain_utf8(folder: Path) -> Iterator[Path]:
    """transformers rejects JSON with a byte-order mark, so it is shown a copy without."""
    marked = [path for path in folder.glob("*.json") if _encoding_of(path) != "utf-8"]
    if not marked:
        yield folder
        return
    with tempfile.TemporaryDirectory() as temporary:
        for path in folder.iterdir():
            if path in marked:
                Path(temporary, path.name).write_text(path.read_text(_encoding_of(path)), "utf-8")
            else:
                Path(temporary, path.name).symlink_to(path.absolute())
        yield Path(temporary)


def _encoding_of(path: Path) -> str:
    with path.open("rb") as file:
        return json.detect_encoding(file.read(4))
