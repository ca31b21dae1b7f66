"""Tells one model from another that has taken its name, by the content of their files."""

import hashlib
import itertools
import json
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from jax_engine import EngineOptions, ModelError

# A folder may also hold logs, results and a trainer's state, which change no result.
_SETTINGS = re.compile(
    r"((adapter|generation|quant|quantize)_)?config\.json|added_tokens\.json|merges\.txt"
    r"|special_tokens_map\.json|(chat_template|tokenizer|tokenizer_config|vocab)\.\w+"
)
_WEIGHTS = re.compile(
    r"(?!optimizer|rng_state|scaler|scheduler|training_args).*\.(safetensors|bin|pt|pth)"
)
_CONFIGS = ("config.json", "adapter_config.json", "tokenizer_config.json", "tokenizer.json")


def model_digest(model: str, options: EngineOptions) -> str:
    """For a model that has been loaded, so that the hub's cache has the files that were read."""
    try:
        paths = list(_all_files(model, options))
        with ThreadPoolExecutor(8, "jax-engine-digest") as threads:
            digests = [*threads.map(_digest_of, paths), *_bucket_versions(model, options)]
        return hashlib.sha256(b"".join(digests)).hexdigest()[:16]
    except OSError as error:
        raise ModelError(f"cannot read {error.filename}: {error.strerror}") from None


def _bucket_versions(model: str, options: EngineOptions) -> Iterator[bytes]:
    """A bucket's files are not here, so their ETags stand for them."""
    for name in filter(None, (model, options.lora, options.tokenizer)):
        if name.startswith("gs://"):
            from obstore.store import from_url

            for each in itertools.chain.from_iterable(from_url(name).list()):
                if _SETTINGS.fullmatch(each["path"]) or _WEIGHTS.fullmatch(each["path"]):
                    yield f"{each['path']} {each['e_tag']}".encode()


def _all_files(model: str, options: EngineOptions) -> Iterator[Path]:
    def files(name: str | None, revision: str | None, *, weights: bool) -> list[Path]:
        folder = _folder_of(name, revision, options.download_dir) if name else None
        return [] if folder is None else _files_in(folder, weights=weights)

    has_weights = options.load_format != "dummy"
    own = {path.name: path for path in files(model, options.revision, weights=False)}
    if "config.json" not in own and "adapter_config.json" in own:
        adapter = json.loads(own["adapter_config.json"].read_bytes())
        yield from files(adapter["base_model_name_or_path"], adapter.get("revision"), weights=True)
    yield from files(model, options.revision, weights=has_weights)
    yield from files(options.lora, None, weights=True)
    if options.tokenizer or options.tokenizer_revision:
        yield from files(options.tokenizer or model, options.tokenizer_revision, weights=False)
    if options.generation_config not in ("auto", "vllm"):
        yield Path(options.generation_config).expanduser() / "generation_config.json"


def _folder_of(name: str, revision: str | None, cache: str | None) -> Path | None:
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    if name.startswith("gs://"):
        return None
    from huggingface_hub import try_to_load_from_cache  # It would slow every command's start.

    cached = (try_to_load_from_cache(name, each, cache, revision) for each in _CONFIGS)
    return next((Path(path).parent for path in cached if isinstance(path, str)), None)


def _files_in(folder: Path, *, weights: bool) -> list[Path]:
    paths = [path for path in folder.iterdir() if _SETTINGS.fullmatch(path.name)]
    if weights:
        usual = [path for path in folder.iterdir() if _WEIGHTS.fullmatch(path.name)]
        orbax = (path for tree in folder.rglob("_METADATA") for path in tree.parent.rglob("*"))
        paths += usual or orbax
    return sorted(path for path in paths if path.is_file())


def _digest_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
