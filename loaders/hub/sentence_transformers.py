"""Reads the files that sentence-transformers keeps beside a model."""

import sys
from pathlib import Path
from typing import Any

from jax_engine.loaders.hub.json_files import check_inside, read_json, read_json_list
from jax_engine.models_flax.config import Config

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
# What the Transformer module passes on to transformers, under old names and new.
_ARGUMENTS = (
    *("model_args", "model_kwargs", "config_args", "config_kwargs"),
    *("tokenizer_args", "processor_kwargs"),
)
# Of those, the ones that change no result, or that are read.
_KNOWN_ARGUMENTS = {
    *("add_pooling_layer", "attn_implementation", "device_map", "dtype", "model_max_length"),
    *("padding_side", "torch_dtype", "trust_remote_code", "use_cache", "use_fast"),
}
_OUTPUTS = {"feature-extraction": "last_hidden_state", "sequence-classification": "logits"}


def read_embedder(folder: Path) -> dict[str, Any] | None:
    """The settings of an embedder or a cross-encoder, or None if the folder holds another kind.

    What cannot be honoured is listed under "unsupported", and refused only if it is needed.
    """
    if not (listing := folder / "modules.json").exists():
        return None
    modules = read_json_list(listing)
    kinds = [_kind(str(module.get("type"))) for module in modules]
    paths = [check_inside(str(module.get("path") or ""), listing) for module in modules]
    if not kinds or "LogitScore" in kinds:  # A language model that reranks is still one.
        return None
    general = _first(folder, "config_sentence_transformers.json")
    text = _first(folder, "sentence_*_config.json")
    prompts = general.section("prompts")
    prefix = prompts.get(general.text("default_prompt_name", ""))
    has_template = "message" in text.section("modality_config")
    settings = {
        "max_length": _max_length(folder, text),
        "lower_case": text.values.get("do_lower_case"),
    }
    unsupported = _unsupported_in_transformer(text)
    unsupported += [f"its Transformer in {paths[0]}"] * (paths[0] not in ("", "."))
    notices = []

    if kinds == ["Transformer"]:
        if text.text("transformer_task", "") != "sequence-classification":
            return None
        settings |= {"is_cross_encoder": True, "activation_fn": general.values.get("activation_fn")}
        if prefix or has_template:
            notices.append(
                "the cross-encoder's default prompt and chat template (modality_config) are not "
                "applied: give score() a chat_template"
            )
        return settings | {"unsupported": "; ".join(unsupported), "notices": notices}

    expected = ["Transformer", "Pooling", *["Dense"] * kinds.count("Dense")]
    if kinds not in (expected, [*expected, "Normalize"]):
        return {"unsupported": f"the modules {', '.join(kinds)} of modules.json"}
    pooling = Config(read_json(folder / paths[1] / "config.json"), f"{paths[1]}/config.json")
    if len(modes := _pooling_modes(pooling)) != 1 or modes[0] not in _MODES:
        unsupported.append(f"pooling by {modes}")
    dense = []
    for kind, path in zip(kinds[2:], paths[2:], strict=True):
        file = folder / path / "config.json"
        own = read_json(file) if kind == "Dense" or (path and file.exists()) else {}
        unsupported += [f"a {kind} module's {key}" for key in _rewirings(own)]
        if kind == "Dense":
            activation = str(own.get("activation_function", "Tanh")).rpartition(".")[2]
            sizes = {key: own.get(key) for key in ("out_features", "bias")}
            dense.append({"path": path, "activation": activation, **sizes})

    if not pooling.flag("include_prompt", True) and any(prompts.values()):
        unsupported += ["a default prompt with include_prompt false"] * bool(prefix)
        notices.append("include_prompt is false, but a prompt within a text is pooled with it")
    unsupported += ["a chat template for its texts (modality_config)"] * has_template
    similarity = general.text("similarity_fn_name", "cosine")
    if similarity != "cosine" and (similarity, kinds[-1]) != ("dot", "Normalize"):
        notices.append(f"the model's similarity_fn_name is {similarity}; score() gives the cosine")
    return settings | {
        "pooling": next(iter(modes), None),
        "dense": dense,
        "normalize": "Normalize" in kinds,
        "truncate_dim": general.values.get("truncate_dim"),
        "prefix": prefix,
        "prompts": prompts,
        "include_prompt": pooling.flag("include_prompt", True),
        "unsupported": "; ".join(unsupported),
        "notices": notices,
    }


def _kind(module_class: str) -> str:
    """Class paths vary between releases. Another package's class may do anything."""
    is_own = module_class.startswith("sentence_transformers.")
    return module_class.rpartition(".")[2] if is_own else module_class


def _unsupported_in_transformer(text: Config) -> list[str]:
    keys = ("processing_kwargs", "query_expansion", "tokenizer_name_or_path")
    found = [key for key in keys if text.values.get(key)]
    for key in _ARGUMENTS:
        found += [f"{name} in {key}" for name in text.section(key) if name not in _KNOWN_ARGUMENTS]
    task = text.text("transformer_task", "feature-extraction")
    if task not in _OUTPUTS:
        return [*found, f"the transformer_task {task}"]
    call = Config(Config(text.section("modality_config"), text.file).section("text"), text.file)
    usual = {"method": "forward", "method_output_name": _OUTPUTS[task]}
    return found + [
        f"the {key} {call.values[key]} (modality_config)"
        for key, value in usual.items()
        if call.values.get(key, value) != value
    ]


def _max_length(folder: Path, text: Config) -> Any:
    given = {**text.section("tokenizer_args"), **text.section("processor_kwargs")}
    length = (
        given.get("model_max_length")
        or text.values.get("max_seq_length")
        or _first(folder, "tokenizer_config.json").values.get("model_max_length")
    )
    return int(min(sys.maxsize, length)) if isinstance(length, float) else length


def _pooling_modes(pooling: Config) -> list[str]:
    if (named := pooling.values.get("pooling_mode")) is None:
        return [mode for mode, (_, flag) in _MODES.items() if pooling.values.get(flag)] or ["MEAN"]
    by_name = {name: mode for mode, (name, _) in _MODES.items()}
    names = [named] if isinstance(named, str) else pooling.items("pooling_mode")
    return [by_name.get(name, name) for name in names]


def _rewirings(module: dict[str, Any]) -> list[str]:
    """The keys that make a module do more than replace the sentence embedding."""
    keys = ("module_input_name", "module_output_name")
    found = [key for key in keys if module.get(key) not in (None, "sentence_embedding")]
    return found + ["use_residual"] * bool(module.get("use_residual"))


def _first(folder: Path, pattern: str) -> Config:
    found = (Config(read_json(path), path.name) for path in sorted(folder.glob(pattern)))
    return next(found, Config({}))
