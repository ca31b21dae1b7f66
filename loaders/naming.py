"""Reconciles a family's names with those that a checkpoint really uses."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterable
from typing import TypeVar

from jax_engine.loaders.containers.tensors import Tensor, Tensors
from jax_engine.loaders.experts import split_experts
from jax_engine.models_flax.spec import ModelSpec

Default = TypeVar("Default")

_BODIES = ("model", "transformer", "language_model", "bert", "roberta", "distilbert", "mpnet")
# What torch's DDP, compiler, FSDP and checkpointing put in names.
_WRAPPER = re.compile(r"module|_orig_mod|_\w+_wrapped_module")


def locate(spec: ModelSpec, tensors: Tensors) -> ModelSpec:
    """Finds the body and the head, which wrappers and multimodal models put under prefixes."""
    names = spec.names
    tidy(spec, tensors)
    body = prefix_of(tensors, names.layer.format(0) + names.attention_norm, None)
    if body is None:  # Some families have no such norm in their first layer.
        body = prefix_of(tensors, names.layer.format(0).rstrip("."), names.body)
    head = prefix_of(tensors, names.head, "") + names.head
    names = dataclasses.replace(names, body=body, head=head)
    spec = dataclasses.replace(spec, names=names)
    split_experts(spec, tensors)
    return dataclasses.replace(spec, tied_head=spec.tied_head and tie(spec, tensors))


def unwrapped(name: str) -> str:
    """A wrapper may be around the whole model, or around each layer."""
    return ".".join(part for part in name.split(".") if not _WRAPPER.fullmatch(part))


def unwrap(tensors: Tensors) -> None:
    for name in [name for name in tensors.by_name if unwrapped(name) != name]:
        tensors.add(unwrapped(name), tensors.by_name.pop(name))


def tidy(spec: ModelSpec, tensors: Tensors) -> None:
    """Drops the tensors that have no effect, and brings old names up to date."""
    unused = re.compile("|".join([*spec.names.unused, r"inv_freq$", r"\._extra_state$"]))
    for name in [name for name in tensors.by_name if unused.search(name)]:
        del tensors.by_name[name]
    for name in [name for name in tensors.by_name if name.endswith((".gamma", ".beta"))]:
        module, _, old = name.rpartition(".")  # TensorFlow's names, in the first BERT checkpoints.
        tensors.add(f"{module}.{'weight' if old == 'gamma' else 'bias'}", tensors.by_name.pop(name))


def renamer(located: ModelSpec, others: Iterable[str]) -> Callable[[str], str]:
    """From another source's names for some of a model's tensors, to those of its checkpoint."""
    names = located.names
    in_layer = re.compile(rf"(.*\.|){re.escape(names.layer.partition('{')[0])}[0-9]+\.")
    prefixes = (match[1] for name in others if (match := in_layer.match(name)))
    known = {*_BODIES, *names.body.split("."), *min(prefixes, key=len, default="").split(".")}

    def bare(name: str) -> str:
        return ".".join(itertools.dropwhile(known.__contains__, unwrapped(name).split(".")))

    projections = located.pooler.projections if located.pooler else ()
    heads = {bare(name): name for name in (names.head, *(each.name for each in projections))}

    def rename(name: str) -> str:
        module, dot, part = bare(name).rpartition(".")
        return heads.get(module, names.body + module) + dot + part

    return rename


def prefix_of(tensors: Tensors, module: str, default: Default) -> str | Default:
    pattern = re.compile(rf"(.*\.|){re.escape(module)}\.")
    found = (match[1] for name in tensors.by_name if (match := pattern.match(name)))
    return min(found, key=len, default=default)


def tie(spec: ModelSpec, tensors: Tensors) -> bool:
    """As in transformers, a stored head that differs from the embedding is used."""
    head, embedding = f"{spec.names.head}.weight", f"{spec.names.body}{spec.names.embedding}.weight"
    own = {name for name in tensors.by_name if name.startswith(f"{spec.names.head}.")}
    if own != {head}:
        return not own
    # safetensors keeps only one of two tied names, and it may be either.
    first, second = tensors.by_name.setdefault(embedding, tensors.find(head)), tensors.find(head)
    if first is second or _are_equal(first, second):
        del tensors.by_name[head]
    return head not in tensors


def _are_equal(first: Tensor, second: Tensor) -> bool:
    if (first.shape, first.dtype) != (second.shape, second.dtype) or len(first.shape) != 2:
        return False
    pieces = (slice(start, start + 1024) for start in range(0, first.shape[0], 1024))
    return all(first[rows].tobytes() == second[rows].tobytes() for rows in pieces)
