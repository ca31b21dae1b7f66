"""Spares later starts the import of transformers, which takes seconds.

What transformers builds from a model's files is kept on disk, as the `tokenizers` library saves it.
That encodes and decodes. Anything else, such as a chat template, loads the real one.
"""

import contextlib
import hashlib
import json
import threading
from importlib import metadata
from typing import TYPE_CHECKING, Any

from tokenizers import Tokenizer

from jax_engine.loaders.hub.model_files import TOKENIZER_FILES, ModelFiles
from jax_engine.loaders.hub.tokenizer import load_tokenizer
from jax_engine.utils import disk_cache
from jax_engine.version import __version__

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# A class that has its own version of one of these does more than its backend.
_METHODS = ("encode", "_encode_plus", "decode", "_decode", "convert_ids_to_tokens", "get_vocab")


class _Saved:
    """The part of transformers' interface that generating from a text needs."""

    def __init__(self, data: bytes) -> None:
        self.eos_token_id, self.all_special_ids, splits_special, backend = json.loads(data)
        self._backend = Tokenizer.from_str(backend)
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.encode_special_tokens = splits_special
        self.added_tokens_decoder = self._backend.get_added_tokens_decoder()
        self.convert_ids_to_tokens, self.get_vocab = (
            self._backend.id_to_token,
            self._backend.get_vocab,
        )

    def encode(
        self, text: str, add_special_tokens: bool = True, verbose: bool = False
    ) -> list[int]:
        # Only the batch's method lets other threads run meanwhile.
        return self._backend.encode_batch([text], add_special_tokens=add_special_tokens)[0].ids

    def decode(self, ids: list[int], *, clean_up_tokenization_spaces: bool) -> str:
        assert not clean_up_tokenization_spaces
        return self._backend.decode(ids, skip_special_tokens=False)


class LazyTokenizer:
    """Stands for transformers' tokenizer. Once that is loaded, it answers everything."""

    def __init__(self, files: ModelFiles) -> None:
        self._files, self._loading = files, threading.Lock()
        self._saved: _Saved | None = None
        self._whole: PreTrainedTokenizerBase | None = None
        folder = disk_cache.private_folder()
        path = folder and folder / (_digest(files) + disk_cache.TOKENIZER)
        if path is not None:
            with contextlib.suppress(OSError, ValueError):
                self._saved = _Saved(disk_cache.read(path))
        if self._saved is None and (data := _serialized(self.whole())) and path is not None:
            with contextlib.suppress(OSError):
                disk_cache.write(path, data)

    def whole(self) -> "PreTrainedTokenizerBase":
        with self._loading:
            if self._whole is None:
                self._whole, self._saved = load_tokenizer(self._files), None
        return self._whole

    def __getattr__(self, name: str) -> Any:
        return getattr(saved if hasattr(saved := self._saved, name) else self.whole(), name)

    def __len__(self) -> int:
        return len(self.whole())


def _digest(files: ModelFiles) -> str:
    paths = {path for each in ("config.json", *TOKENIZER_FILES) for path in files.folder.glob(each)}
    readable = sorted(path for path in paths if path.is_file())
    contents = [(path.name, hashlib.sha256(path.read_bytes()).digest()) for path in readable]
    return disk_cache.digest(
        contents, __version__, *map(metadata.version, ("transformers", "tokenizers"))
    )


def _serialized(tokenizer: Any) -> bytes | None:
    from transformers import TokenizersBackend

    if any(
        getattr(type(tokenizer), x, None) is not getattr(TokenizersBackend, x) for x in _METHODS
    ):
        return None
    try:
        backend = tokenizer.backend_tokenizer.to_str()
    except Exception:  # It has a part that is written in Python.
        return None
    facts = tokenizer.eos_token_id, tokenizer.all_special_ids, tokenizer.split_special_tokens
    return json.dumps([*facts, backend]).encode()
