"""What the ranks must have in common. Each would otherwise run on, and give wrong answers."""

import dataclasses
import hashlib
import json
import os
import reprlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jax_engine.config.engine_config import EngineConfig
from jax_engine.distributed.group import Group
from jax_engine.errors import InvalidInputError
from jax_engine.loaders.checkpoint import Contents
from jax_engine.models_flax.params.specs import MatrixSpec
from jax_engine.options import EngineOptions
from jax_engine.platforms import plugins
from jax_engine.platforms.hardware import Hardware
from jax_engine.version import __version__

# These may differ, as may the model's path. What the files hold is compared in their place.
_PER_HOST_OPTIONS = (
    *("coordinator_address", "process_id", "join_timeout", "hf_token", "download_dir"),
    *("use_tqdm_on_load", "pt_load_map_location", "tokenizer", "generation_config", "lora"),
    *("allowed_media_domains", "allowed_local_media_path"),
)
# Each host compiles its own copy of a program, and the copies must match.
_COMPILERS = ("jax", "jaxlib", "libtpu", "jax-cuda12-plugin", "jax-cuda13-plugin")
_COMPILER_FLAGS = ("XLA_FLAGS", "LIBTPU_INIT_ARGS")
_SAMPLED_ROWS = 4


def agree_on_options(group: Group, options: EngineOptions) -> None:
    versions = {name: plugins.version_of(name) for name in _COMPILERS}
    versions["jax-engine"] = __version__
    agree(group, {f"the version of {name}": version for name, version in versions.items()})
    for variable in _COMPILER_FLAGS:
        flags = (each.partition("=") for each in os.getenv(variable, "").split())
        flags = (each for each in flags if "_dump" not in each[0])  # These change no program.
        agree(group, {f"{name} in {variable}": value or "set" for name, _, value in flags})
    chosen = dataclasses.asdict(options)
    agree(group, {name: value for name, value in chosen.items() if name not in _PER_HOST_OPTIONS})


def agree_on_config(group: Group, config: dict[str, Any]) -> None:
    agree(group, {f"the model's {key}": value for key, value in config.items()})


def tightest_hardware(group: Group, own: Hardware) -> Hardware:
    """Every rank must plan the same KV cache, so all plan for the host that has the least room."""
    hosts = [Hardware(**each) for each in group.all_gather(dataclasses.asdict(own))]
    tightest = min(hosts, key=lambda each: each.memory_bytes - each.held_bytes)
    free = [each.host_bytes for each in hosts if each.host_bytes is not None]
    return dataclasses.replace(tightest, hosts=len(hosts), host_bytes=min(free, default=None))


def agree_on_model(group: Group, config: EngineConfig, contents: Contents) -> None:
    facts = {
        "the digest of the model's weights": _digest(config, contents, lambda x: (x[0], x[-1])),
        "the attention kernel": config.context.attention.name,
        "the matmul kernel": config.context.matmul.name,
        "the list of compiled sizes": config.programs.keys,
    }
    agree(group, facts | dataclasses.asdict(config.scheduler) | dataclasses.asdict(config.cache))


def agree_on_new_weights(group: Group, config: EngineConfig, contents: Contents) -> None:
    agree(group, {"the digest of the new weights": _digest(config, contents, list)})


def _digest(
    config: EngineConfig, contents: Contents, choose: Callable[[Sequence[str]], Sequence[str]]
) -> str:
    """Of a sample, because no rank reads all the weights. `choose` picks from a stack's names."""
    digest = hashlib.sha256(" ".join(sorted(contents.names)).encode())
    for _, vector in sorted(contents.vectors.items()):
        digest.update(b"" if vector is None else np.ascontiguousarray(vector[()]).tobytes())
    for param in jax.tree.leaves(config.model):
        for source in param.sources if isinstance(param, MatrixSpec) else ():
            outputs, inputs = source.shape
            for matrix in filter(None, map(contents.matrices.get, choose(source.names))):
                rows = slice(0, min(outputs, _SAMPLED_ROWS))
                for array in jax.tree.leaves(matrix.read(rows, slice(0, inputs))):
                    digest.update(array.tobytes())
    return digest.hexdigest()[:16]


def agree(group: Group, facts: dict[str, Any]) -> None:
    """A difference ends the group."""
    first, *others = group.all_gather(json.loads(json.dumps(facts, default=repr)))
    for rank, own in enumerate(others, start=1):
        for name in {**first, **own}:
            values = own.get(name), first.get(name)
            if json.dumps(values[0], sort_keys=True) != json.dumps(values[1], sort_keys=True):
                theirs, leaders = map(reprlib.repr, values)
                cause = f"{name} is {theirs} on rank {rank}, and {leaders} on rank 0"
                group.fail(cause)
                raise InvalidInputError(cause)
