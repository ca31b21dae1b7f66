"""Loads a tokenizer."""

import contextlib
import functools
import json
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from jax_engine.errors import ModelError, first_line
from jax_engine.loaders.hub.json_files import read_json
from jax_engine.loaders.hub.model_files import ModelFiles
from jax_engine.models_flax.config import Config

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")


def has_tokenizer_files(files: ModelFiles) -> bool:
    return any((files.folder / name).exists() for name in _VOCABULARY_FILES)


def require_tokenizer_files(files: ModelFiles) -> None:
    # Given none of these, transformers makes up a tokenizer with an empty vocabulary.
    if not has_tokenizer_files(files):
        raise ModelError(
            f"{files.name} has no tokenizer.json: name another `tokenizer`, "
            "or set `skip_tokenizer_init` and pass token ids"
        )


def load_tokenizer(files: ModelFiles) -> "PreTrainedTokenizerBase":
    require_tokenizer_files(files)
    # On import, transformers says that "models won't be available". Ours are.
    with _without_log("transformers", "PyTorch was not found"):
        from transformers import AutoTokenizer  # Takes seconds, and not every caller needs it.

    try:
        with (
            _in_plain_utf8(files.folder) as folder,
            _without_log("transformers.tokenization_utils_tokenizers", "fix_mistral_regex"),
        ):
            load = functools.partial(AutoTokenizer.from_pretrained, folder, trust_remote_code=False)
            if _has_mistrals_wrong_regex(tokenizer := load()):
                tokenizer = load(fix_mistral_regex=True)
    except Exception as error:  # The tokenizers library raises plain Exception.
        for path in sorted(files.folder.glob("*token*.json")):
            read_json(path)  # Names the file, if it is one that is damaged.
        raise ModelError(
            f"cannot load the tokenizer in {files.folder}: {first_line(error)}"
        ) from error
    # A multimodal model may keep its template where only its processor looks.
    if not tokenizer.chat_template and (path := files.folder / "chat_template.json").exists():
        tokenizer.chat_template = Config(read_json(path), path.name).text("chat_template")
    return tokenizer


def _has_mistrals_wrong_regex(tokenizer: "PreTrainedTokenizerBase") -> bool:
    """transformers suspects it from config.json alone, but its fix suits only Mistral's tokens."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    is_suspected = getattr(backend, "fix_mistral_regex", None) is False
    is_settled = "fix_mistral_regex" in tokenizer.init_kwargs  # By tokenizer_config.json.
    return is_suspected and not is_settled and tokenizer.convert_ids_to_tokens(3) == "[INST]"


@contextlib.contextmanager
def _without_log(logger: str, words: str) -> Iterator[None]:
    def is_wanted(record: logging.LogRecord) -> bool:
        return words not in record.getMessage()

    logging.getLogger(logger).addFilter(is_wanted)
    try:
        yield
    finally:
        logging.getLogger(logger).removeFilter(is_wanted)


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
