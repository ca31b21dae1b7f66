"""Reads a PEFT LoRA adapter, and merges it into each piece of a checkpoint as that is read."""

import dataclasses
import functools
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jax_engine.console import notice
from jax_engine.errors import ModelError
from jax_engine.loaders import naming
from jax_engine.loaders.containers.pytorch import MapLocation, open_pytorch
from jax_engine.loaders.containers.safetensors import open_safetensors
from jax_engine.loaders.containers.tensors import FLOATS, Tensor, Tensors
from jax_engine.loaders.hub.json_files import read_json
from jax_engine.loaders.hub.model_files import ADAPTER_CONFIG, ModelFiles
from jax_engine.loaders.quantization.scheme import matches
from jax_engine.models_flax.config import Config
from jax_engine.models_flax.spec import ModelSpec

# Variants that merge in another way, or not at all.
_UNSUPPORTED = (
    *("alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication"),
    *("target_parameters", "trainable_token_indices", "use_bdlora", "use_qalora"),
    *("monteclora_config", "velora_config"),
)
# Other initializations modify the base model's weights, and the adapter does not hold that change.
_PLAIN_INITS = (True, False, "gaussian", "eva", "mica", "nora", "orthogonal")
_OWN_TENSOR = re.compile(r"(.+)\.lora_(?:embedding_)?(A|B|magnitude_vector|B\.bias)(?:\.weight)?")
_ADAPTER_NAME = re.compile(r"(?<=\.lora_[AB])\.default")
_PEFT_PREFIX = "base_model.model."
_SAME_MODEL = "check that the adapter was trained on this model"


@dataclass(frozen=True)
class AdapterConfig:
    """The settings of a PEFT LoRA adapter, checked."""

    values: Mapping[str, Any]
    origin: str

    def __post_init__(self) -> None:
        config = self.values
        refused = [key for key in _UNSUPPORTED if config.get(key)]
        refused += ["peft_type"] * (config.get("peft_type", "LORA") != "LORA")
        refused += ["init_lora_weights"] * (config.get("init_lora_weights", 1) not in _PLAIN_INITS)
        if refused:
            raise ModelError(
                f"{refused[0]}={config[refused[0]]!r} in {self.origin} is not supported: merge the "
                "adapter with PEFT's merge_and_unload(), and save that"
            )

    def scale(self, module: str, rank: int) -> float:
        patterns = Config(self.values, ADAPTER_CONFIG).section("alpha_pattern")
        own = (alpha for key, alpha in patterns.items() if matches(rf"(.*\.)?({key})$", module))
        alpha = next(own, self.values.get("lora_alpha", 8))
        if isinstance(alpha, bool) or not isinstance(alpha, int | float):
            raise ModelError(f"lora_alpha in {ADAPTER_CONFIG} must be a number, not {alpha!r}")
        return alpha / (math.sqrt(rank) if self.values.get("use_rslora") else rank)


class Adapter:
    """An adapter's files. The constructor checks its config, which needs no weights."""

    def __init__(self, files: ModelFiles) -> None:
        path = files.folder / ADAPTER_CONFIG
        self.files, self.config = files, AdapterConfig(read_json(path), str(path))

    def base(self) -> ModelFiles | None:
        """The model that it was trained on, if it says."""
        config = Config(self.config.values, ADAPTER_CONFIG)
        name, revision = config.text("base_model_name_or_path", ""), config.text("revision", "")
        if not name:
            return None
        return dataclasses.replace(self.files, name=name, revision=revision or None)

    def check_suits(self, spec: ModelSpec) -> None:
        task = self.config.values.get("task_type")
        if task in ("SEQ_CLS", "TOKEN_CLS") and not (spec.pooler and spec.pooler.task != "embed"):
            raise ModelError(
                f"task_type={task!r} in {ADAPTER_CONFIG} needs a classifier: give the "
                "`architectures` and `num_labels` that it was trained with in hf_overrides"
            )

    def merge_into(self, spec: ModelSpec, tensors: Tensors, location: MapLocation) -> ModelSpec:
        """The tensors have been located. The result's head is untied if the adapter unties it."""
        own = self.open(location)
        rename, names = naming.renamer(spec, own), spec.names
        head, embedding = f"{names.head}.weight", f"{names.body}{names.embedding}.weight"
        if spec.tied_head and self._unties(spec):
            tensors.add(head, tensors.find(embedding))
            spec = dataclasses.replace(spec, tied_head=False)
        shared = {head: embedding} if spec.tied_head else {}

        factors, whole = split_factors(own)
        for name, tensor in whole.items():
            name = rename(name.replace(".base_layer.", "."))
            tensors.by_name[shared.get(name, name)] = tensor
        for module, parts in factors.items():
            name = rename(f"{module}.weight")
            if shared and name in (head, embedding):
                notice(f"the adapter's {module} is merged into the tied embedding and head alike")
            is_table = f"{module}.lora_embedding_A" in own
            transposed = is_table or (names.transposed and name != head)
            self._merge(module, parts, tensors, shared.get(name, name), transposed=transposed)
        return spec

    def open(self, location: MapLocation) -> dict[str, Tensor]:
        safe, pickled = "adapter_model.safetensors", "adapter_model.bin"
        present = self.files.names_here()
        present = present if safe in present else self.files.names()
        if safe in present:
            named = open_safetensors(*self.files.fetch([safe]))
        elif pickled in present:
            named = open_pytorch(self.files.fetch([pickled]), location)
        else:
            raise ModelError(f"{self.files.name} has no {safe}: check that it is complete")
        return by_own_names(named)

    def _unties(self, spec: ModelSpec) -> bool:
        """PEFT trains a copy of each module that it saves whole."""
        tables = {name.rpartition(".")[2] for name in (spec.names.head, spec.names.embedding)}
        saved = {
            str(name).rpartition(".")[2] for name in self.config.values.get("modules_to_save") or ()
        }
        return bool(tables & saved) and not self.config.values.get("ensure_weight_tying")

    def _merge(
        self, module: str, parts: dict[str, Tensor], tensors: Tensors, name: str, transposed: bool
    ) -> None:
        base = tensors.by_name.get(name)
        if base is None or base.dtype not in FLOATS:
            raise ModelError(
                f"the adapter changes {module}, and the checkpoint has no unquantized tensor "
                f"{name}: use the dense model that the adapter was trained on"
            )
        rank = checked_rank(module, parts, base.shape[:: -1 if transposed else 1])
        scale = self.config.scale(module, rank)
        read = functools.partial(_read_merged, base, parts, scale, transposed)
        tensors.by_name[name] = Tensor(base.shape, "float32", base.file, read)
        if "B.bias" in parts:
            bias = tensors.find(name := name.removesuffix("weight") + "bias")
            values = _floats(bias[()]) + scale * _floats(parts["B.bias"][()])
            tensors.by_name[name] = Tensor(bias.shape, "float32", bias.file, values.__getitem__)


def by_own_names(named: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    """Without what PEFT and other wrappers add. A state_dict has the adapter's name in them."""
    own = {
        _ADAPTER_NAME.sub("", naming.unwrapped(name).removeprefix(_PEFT_PREFIX)): tensor
        for name, tensor in named
    }
    if not own:
        raise ModelError("the adapter has no tensors")
    return own


def split_factors(own: dict[str, Tensor]) -> tuple[dict[str, dict[str, Tensor]], dict[str, Tensor]]:
    """Each module's factors, and the tensors that were trained whole."""
    factors: dict[str, dict[str, Tensor]] = {}
    whole = {}
    for name, tensor in own.items():
        if match := _OWN_TENSOR.fullmatch(name):
            factors.setdefault(match[1], {})[match[2]] = tensor
        else:
            whole[name] = tensor
    return factors, whole


def checked_rank(module: str, parts: dict[str, Tensor], shape: tuple[int, ...]) -> int:
    """`shape` is the module's, [outputs, inputs]."""
    if absent := {"A", "B"} - parts.keys():
        raise ModelError(f"the adapter lacks lora_{min(absent)} of {module}")
    rank = max(parts["A"].shape[:1], default=0)
    wanted = {"A": (rank, *shape[1:]), "B": (shape[0], rank)}
    for part, tensor in parts.items():
        if tensor.shape != (expected := wanted.get(part, shape[:1])) or not rank:
            raise ModelError(
                f"lora_{part} of {module} has shape {list(tensor.shape)}, but the model calls "
                f"for {list(expected)}: {_SAME_MODEL}"
            )
    return rank


def _read_merged(
    base: Tensor, parts: dict[str, Tensor], scale: float, transposed: bool, index: tuple[slice, ...]
) -> np.ndarray:
    outputs, inputs = index[::-1] if transposed else index
    magnitudes = parts.get("magnitude_vector")
    read = inputs if magnitudes is None else slice(None)  # DoRA needs each output's whole norm.
    merged = _floats(base[read, outputs].T if transposed else base[outputs, read])
    merged += _floats(parts["B"][outputs]) @ _floats(parts["A"][:, read]) * scale
    if magnitudes is not None:
        factors = _floats(magnitudes[outputs]) / np.linalg.norm(merged, axis=1)
        merged = merged[:, inputs] * factors[:, None]
    return merged.T if transposed else merged


def _floats(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float32)
