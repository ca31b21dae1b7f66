"""Gives each expert tensors of its own, where a checkpoint has one for all of a layer's."""

import dataclasses
import functools
import itertools
from typing import Any

from jax_engine.loaders.containers.tensors import FLOATS, Tensor, Tensors
from jax_engine.models_flax.spec import ModelSpec
from jax_engine.pallas_kernels.matmul.quantization import MXFP4

# By the ending of a layer's tensor, the name of an expert's part. The last three are gpt-oss's.
_PARTS = {"": "weight", "_bias": "bias", "_blocks": "weight_blocks", "_scales": "weight_scales"}


def split_experts(spec: ModelSpec, tensors: Tensors) -> None:
    """transformers 5 holds a layer's experts in two tensors [experts, outputs, inputs]."""
    names, by_name = spec.names, tensors.by_name
    fused = {"gate_up_proj": names.expert_gate_up, "down_proj": (names.expert_down,)}
    for number, layer in enumerate(spec.layers):
        if (moe := layer.moe) is None:
            continue
        prefix = names.layer_prefix(number)
        router, usual = f"{prefix}{names.router}.weight", f"{prefix}mlp.gate.weight"
        if router not in by_name and usual in by_name:
            by_name[router] = by_name.pop(usual)
        for block, own, ending in itertools.product(("mlp.", ""), fused, _PARTS):
            if (name := f"{prefix}{block}experts.{own}{ending}") not in tensors:
                continue
            modules, is_transposed = fused[own], names.interleaved_experts and not ending
            outputs, inputs = (moe.expert.size, spec.hidden_size)[:: 1 if len(modules) == 2 else -1]
            row = _row_shape(ending, inputs)
            if not ending and len(modules) * outputs != inputs:  # Qwen3-VL's are transposed too.
                is_transposed |= by_name[name].shape[1:] == (inputs, len(modules) * outputs)
            stored = (len(modules) * outputs, *row)[:: -1 if is_transposed else 1]
            dtypes = ["uint8"] if ending in ("_blocks", "_scales") else FLOATS
            whole = tensors.take(name, (moe.num_experts, *stored), dtypes=dtypes)
            for expert, place in itertools.product(range(moe.num_experts), range(len(modules))):
                rows = range(place * outputs, (place + 1) * outputs)
                if names.interleaved_experts:
                    rows = range(place, len(modules) * outputs, len(modules))
                read = functools.partial(_read_expert, whole, expert, rows, is_transposed)
                tensors.add(
                    f"{prefix}{names.expert.format(expert)}{modules[place]}.{_PARTS[ending]}",
                    dataclasses.replace(whole, shape=(outputs, *row), read=read),
                )


def _row_shape(ending: str, inputs: int) -> tuple[int, ...]:
    groups = MXFP4.num_groups(inputs)
    return {"": (inputs,), "_bias": (), "_blocks": (groups, 16), "_scales": (groups,)}[ending]


def _read_expert(
    whole: Tensor, expert: int, rows: range, is_transposed: bool, index: tuple[slice, ...]
) -> Any:
    wanted = rows[index[0]]
    own = (slice(wanted.start, wanted.stop), *index[1:])[:: -1 if is_transposed else 1]
    part = whole.part(slice(expert, expert + 1), *own)[0]
    return (part.T if is_transposed else part)[:: rows.step]
