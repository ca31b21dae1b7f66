"""Reads the files that sentence-transformers keeps beside a model."""

from pathlib import Path, PurePosixPath
from typing import Any

from jax_engine.errors import ModelError
from jax_engine.loaders.json_files import read_json, read_json_list

FILES = [
    "modules.json",
    "sentence_*_config.json",
    "config_sentence_transformers.json",
    "[0-9]*/config.json",
]
# Each way of pooling, under its name and under the flag that stood for it before.
_MODES = {
    "CLS": ("cls", "pooling_mode_cls_token"),
    "LAST": ("lasttoken", "pooling_mode_lasttoken"),
    "MEAN": ("mean", "pooling_mode_mean_tokens"),
    "MAX": ("max", "pooling_mode_max_tokens"),
    "MEAN_SQRT_LEN": ("mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens"),
    "WEIGHTED_MEAN": ("weightedmean", "pooling_mode_weightedmean_tokens"),
}


def read_embedder(folder: Path) -> dict[str, Any] | None:
    """The settings of an embedding model, or None if the folder holds another kind.

    What cannot be honoured is listed under "unsupported", and refused only if it is needed.
    """
    if not (folder / "modules.json").exists():
        return None
    modules = read_json_list(folder / "modules.json")
    kinds = [str(module.get("type")).rpartition(".")[2] for module in modules]
    paths = [_inside(folder, str(module.get("path") or "")) for module in modules]
    if "Pooling" not in kinds:
        return None
    unsupported, dense = [], []
    expected = ["Transformer", "Pooling", *["Dense"] * kinds.count("Dense")]
    if kinds not in (expected, [*expected, "Normalize"]):
        unsupported.append(f"the modules {', '.join(kinds)} of modules.json")

    pooling = read_json(folder / paths[kinds.index("Pooling")] / "config.json")
    named = pooling.get("pooling_mode")
    named = named if isinstance(named, list) else [named]
    modes = [mode for mode, (name, flag) in _MODES.items() if name in named or pooling.get(flag)]
    if len(modes) != 1:
        unsupported.append(f"pooling by {modes or named}")
    for path in (path for path, kind in zip(paths, kinds, strict=True) if kind == "Dense"):
        own = read_json(folder / path / "config.json")
        activation = str(own.get("activation_function", "Tanh")).rpartition(".")[2]
        sizes = {key: own.get(key) for key in ("out_features", "bias")}
        dense.append({"path": path, "activation": activation, **sizes})
        unsupported += ["a Dense module's use_residual"] * bool(own.get("use_residual"))

    general = _first(folder, "config_sentence_transformers.json")
    prefix = (general.get("prompts") or {}).get(general.get("default_prompt_name"))
    if prefix and not pooling.get("include_prompt", True):
        unsupported.append("a default prompt with include_prompt false")
    text = _first(folder, "sentence_*_config.json")
    if "message" in (text.get("modality_config") or ()):
        unsupported.append("a chat template for its texts (modality_config)")
    unsupported += [key for key in ("processing_kwargs", "query_expansion") if text.get(key)]
    length = text.get("max_seq_length") or _first(folder, "tokenizer_config.json").get(
        "model_max_length"
    )
    return {
        "pooling": modes[0] if modes else None,
        "dense": dense,
        "normalize": "Normalize" in kinds,
        "max_length": int(length) if isinstance(length, float) else length,
        "lower_case": text.get("do_lower_case"),
        "prefix": prefix,
        "unsupported": "; ".join(unsupported),
    }


def _first(folder: Path, pattern: str) -> dict[str, Any]:
    return next(map(read_json, sorted(folder.glob(pattern))), {})


def _inside(folder: Path, path: str) -> str:
    if PurePosixPath(path).is_absolute() or ".." in PurePosixPath(path).parts:
        raise ModelError(
            f"{folder / 'modules.json'} names {path}, which is outside the model's folder"
        )
    return path
