"""Merges a PEFT LoRA adapter into a checkpoint's tensors, as each piece of them is read."""

import dataclasses
import functools
import math
import re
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
_PEFT_PREFIX = "base_model.model."
_SAME_MODEL = "check that the adapter was trained on this model"


@dataclass(frozen=True)
class Adapter:
    """A PEFT LoRA adapter. The constructor checks its config, which needs no weights."""

    files: ModelFiles

    def __post_init__(self) -> None:
        config, path = self._config, self.files.folder / ADAPTER_CONFIG
        refused = [key for key in _UNSUPPORTED if config.get(key)]
        refused += ["peft_type"] * (config.get("peft_type", "LORA") != "LORA")
        refused += ["init_lora_weights"] * (config.get("init_lora_weights", 1) not in _PLAIN_INITS)
        if refused:
            raise ModelError(
                f"{refused[0]}={config[refused[0]]!r} in {path} is not supported: merge the "
                "adapter with PEFT's merge_and_unload(), and save that"
            )

    def base(self) -> ModelFiles | None:
        """The model that it was trained on, if it says."""
        config = Config(self._config, ADAPTER_CONFIG)
        name, revision = config.text("base_model_name_or_path", ""), config.text("revision", "")
        if not name:
            return None
        return dataclasses.replace(self.files, name=name, revision=revision or None)

    def check_suits(self, spec: ModelSpec) -> None:
        task = self._config.get("task_type")
        if task in ("SEQ_CLS", "TOKEN_CLS") and not (spec.pooler and spec.pooler.task != "embed"):
            raise ModelError(
                f"task_type={task!r} in {ADAPTER_CONFIG} needs a classifier: give the "
                "`architectures` and `num_labels` that it was trained with in hf_overrides"
            )

    def merge_into(self, spec: ModelSpec, tensors: Tensors, location: MapLocation) -> ModelSpec:
        """The tensors have been located. The result's head is untied if the adapter unties it."""
        own = self._open(location)
        rename, names = naming.renamer(spec, own), spec.names
        head, embedding = f"{names.head}.weight", f"{names.body}{names.embedding}.weight"
        if spec.tied_head and self._unties(spec):
            tensors.add(head, tensors.find(embedding))
            spec = dataclasses.replace(spec, tied_head=False)
        shared = {head: embedding} if spec.tied_head else {}

        factors: dict[str, dict[str, Tensor]] = {}
        for name, tensor in own.items():
            if match := _OWN_TENSOR.fullmatch(name):
                factors.setdefault(match[1], {})[match[2]] = tensor
            else:  # A module that was trained whole.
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

    @functools.cached_property
    def _config(self) -> dict[str, Any]:
        return read_json(self.files.folder / ADAPTER_CONFIG)

    def _open(self, location: MapLocation) -> dict[str, Tensor]:
        safe, pickled = "adapter_model.safetensors", "adapter_model.bin"
        present = self.files.names_here()
        present = present if safe in present else self.files.names()
        if safe in present:
            named = open_safetensors(*self.files.fetch([safe]))
        elif pickled in present:
            named = open_pytorch(self.files.fetch([pickled]), location)
        else:
            raise ModelError(f"{self.files.name} has no {safe}: check that it is complete")
        own = {naming.unwrapped(name).removeprefix(_PEFT_PREFIX): each for name, each in named}
        if not own:
            raise ModelError(f"the adapter in {self.files.name} has no tensors")
        return own

    def _unties(self, spec: ModelSpec) -> bool:
        """PEFT trains a copy of each module that it saves whole."""
        tables = {name.rpartition(".")[2] for name in (spec.names.head, spec.names.embedding)}
        saved = {str(name).rpartition(".")[2] for name in self._config.get("modules_to_save") or ()}
        return bool(tables & saved) and not self._config.get("ensure_weight_tying")

    def _scale(self, module: str, rank: int) -> float:
        patterns = Config(self._config, ADAPTER_CONFIG).section("alpha_pattern")
        own = (alpha for key, alpha in patterns.items() if matches(rf"(.*\.)?({key})$", module))
        alpha = next(own, self._config.get("lora_alpha", 8))
        if isinstance(alpha, bool) or not isinstance(alpha, int | float):
            raise ModelError(f"lora_alpha in {ADAPTER_CONFIG} must be a number, not {alpha!r}")
        return alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank)

    def _merge(
        self, module: str, parts: dict[str, Tensor], tensors: Tensors, name: str, transposed: bool
    ) -> None:
        base = tensors.by_name.get(name)
        if base is None or base.dtype not in FLOATS:
            raise ModelError(
                f"the adapter changes {module}, and the checkpoint has no unquantized tensor "
                f"{name}: use the dense model that the adapter was trained on"
            )
        if absent := {"A", "B"} - parts.keys():
            raise ModelError(f"the adapter lacks lora_{min(absent)} of {module}")
        shape, rank = base.shape[:: -1 if transposed else 1], max(parts["A"].shape[:1], default=0)
        wanted = {"A": (rank, *shape[1:]), "B": (shape[0], rank)}
        for part, tensor in parts.items():
            if tensor.shape != (expected := wanted.get(part, shape[:1])) or not rank:
                raise ModelError(
                    f"lora_{part} of {module} has shape {list(tensor.shape)}, but the model calls "
                    f"for {list(expected)}: {_SAME_MODEL}"
                )
        scale = self._scale(module, rank)
        read = functools.partial(_read_merged, base, parts, scale, transposed)
        tensors.by_name[name] = Tensor(base.shape, "float32", base.file, read)
        if "B.bias" in parts:
            bias = tensors.find(name := name.removesuffix("weight") + "bias")
            values = _floats(bias[()]) + scale * _floats(parts["B.bias"][()])
            tensors.by_name[name] = Tensor(bias.shape, "float32", bias.file, values.__getitem__)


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
