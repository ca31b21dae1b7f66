"""Compiles a plan with the real TPU compiler, which needs no TPU.

That happens in a process of its own, whose settings keep libtpu from asking a cloud metadata
server for them. Run as a module, this is that process.
"""

import dataclasses
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from jax_engine.device.blueprint import Blueprint, draw_up
from jax_engine.device.programs import Program
from jax_engine.errors import InvalidInputError, JaxEngineError, first_line, is_out_of_memory
from jax_engine.loaders.model import Description
from jax_engine.options import EngineOptions

_OFFLINE = {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}


@dataclass(frozen=True, kw_only=True)
class Compiled:
    """The compiler's account of one device, over the largest program of each kind."""

    total_bytes: int = 0
    temporary_bytes: int = 0
    offloaded_bytes: int = 0
    refusal: str | None = None  # If it ran out of memory.


def compile_for(topology: str, config: dict[str, Any], options: EngineOptions) -> Compiled:
    if find_spec("libtpu") is None:
        raise InvalidInputError("compiling a plan needs libtpu: install jax-engine's [tpu] extra")
    settings = {**dataclasses.asdict(options), "hf_token": None}
    result = subprocess.run(
        [sys.executable, "-P", "-m", __name__],
        input=json.dumps([topology, config, settings], default=str),
        env=os.environ | _OFFLINE,
        capture_output=True,
        text=True,
    )
    if result.returncode:
        cause = result.stderr.strip().splitlines()[-1:] or [f"status {result.returncode}"]
        raise JaxEngineError(f"the TPU compiler failed for {topology}: {cause[0][:400]}")
    return Compiled(**json.loads(result.stdout.splitlines()[-1]))


def analyze(blueprint: Blueprint) -> Compiled:
    programs = blueprint.programs
    analyses: list[Any] = []
    for kind, sizes in programs.sizes.items():
        try:
            analyses.append(programs.lower(Program(kind, sizes[-1])).compile().memory_analysis())
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            return Compiled(refusal=first_line(error))
    temporaries = max(
        each.temp_size_in_bytes + each.output_size_in_bytes - each.alias_size_in_bytes
        for each in analyses
    )
    return Compiled(
        total_bytes=max(each.argument_size_in_bytes for each in analyses) + temporaries,
        temporary_bytes=temporaries,
        offloaded_bytes=max(each.host_argument_size_in_bytes for each in analyses),
    )


def _main() -> None:
    from jax.experimental import topologies

    topology, config, settings = json.load(sys.stdin)
    # A v4 chip's two cores work as one device, but are described as two unless asked.
    style = {"chip_config_name": "megacore"} if topology.startswith("v4:") else {}
    devices = topologies.get_topology_desc(topology, "tpu", **style).devices
    options = EngineOptions(**settings)
    blueprint = draw_up(Description(config, options.quantization), options, devices)
    print(json.dumps(dataclasses.asdict(analyze(blueprint))))


if __name__ == "__main__":
    _main()
