"""Loads a tokenizer."""

import logging
from typing import TYPE_CHECKING

from jax_engine.errors import ModelError, first_line
from jax_engine.loaders.model_files import ModelFiles

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")


def load_tokenizer(files: ModelFiles) -> "PreTrainedTokenizerBase":
    # Given none of these, transformers makes up a tokenizer with an empty vocabulary.
    if not any((files.folder / name).exists() for name in _VOCABULARY_FILES):
        raise ModelError(
            f"{files.name} has no tokenizer.json: name another `tokenizer`, "
            "or set `skip_tokenizer_init` and pass token ids"
        )
    logging.getLogger("transformers").addFilter(_is_not_about_missing_torch)
    try:
        from transformers import AutoTokenizer  # Takes seconds, and not every caller needs it.
    finally:
        logging.getLogger("transformers").removeFilter(_is_not_about_missing_torch)

    try:
        return AutoTokenizer.from_pretrained(files.folder, trust_remote_code=False)
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise ModelError(
            f"cannot load the tokenizer in {files.folder}: {first_line(error)}"
        ) from error


def _is_not_about_missing_torch(record: logging.LogRecord) -> bool:
    """On import, transformers says that "models won't be available". Ours are."""
    return "PyTorch was not found" not in record.getMessage()
