"""Compiles a plan with the real TPU or NVIDIA compiler, neither of which needs its hardware.

That happens in a process of its own, whose settings keep libtpu from asking a cloud metadata
server for them. Run as a module, this is that process.
"""

import dataclasses
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from typing import Any

from jax_engine.config.engine_config import resolve_config
from jax_engine.errors import InvalidInputError, JaxEngineError, first_line, is_out_of_memory
from jax_engine.loaders.description import ModelDescription
from jax_engine.options import EngineOptions
from jax_engine.platforms.hardware import Hardware
from jax_engine.platforms.plugins import PLUGIN_NAMES, installed_plugins
from jax_engine.runner.compiler import Compiler
from jax_engine.tools.plan.topologies import described_devices

_OFFLINE = {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}


@dataclass(frozen=True, kw_only=True)
class Compiled:
    """The compiler's memory analysis for one device, over the largest program of each kind."""

    total_bytes: int = 0
    temporary_bytes: int = 0
    offloaded_bytes: int = 0
    refusal: str | None = None  # If it ran out of memory.
    compiler: str = "TPU"  # Or "NVIDIA".


def compile_for(
    topology: str, hardware: Hardware, config: dict[str, Any], options: EngineOptions
) -> Compiled:
    is_gpu = hardware.platform == "gpu"
    compiler, backend = ("NVIDIA", "cuda") if is_gpu else ("TPU", "tpu")
    if not installed_plugins(backend):
        raise InvalidInputError(
            f"compiling a plan needs {PLUGIN_NAMES[backend]}: "
            f"install jax-engine's [{backend}] extra"
        )
    if is_gpu and options.cpu_offload_gb:
        raise InvalidInputError(
            "compile cannot be used with cpu_offload_gb for an NVIDIA target: with no card, "
            "the compiler puts host arrays on the device"
        )
    settings = {**dataclasses.asdict(options), "hf_token": None}
    result = subprocess.run(
        [sys.executable, "-P", "-m", __name__],
        input=json.dumps([topology, dataclasses.asdict(hardware), config, settings], default=str),
        env=os.environ | _OFFLINE,
        capture_output=True,
        text=True,
    )
    if result.returncode:
        cause = result.stderr.strip().splitlines()[-1:] or [f"status {result.returncode}"]
        raise JaxEngineError(f"the {compiler} compiler failed for {topology}: {cause[0][:400]}")
    return Compiled(**json.loads(result.stdout.splitlines()[-1]) | {"compiler": compiler})


def analyze(compiler: Compiler) -> Compiled:
    analyses: list[Any] = []
    for program in compiler.config.programs.by_name.values():
        try:
            lowered = compiler.lower(program.key(program.buckets[-1]))
            analyses.append(lowered.compile().memory_analysis())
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
    topology, hardware, model_config, settings = json.load(sys.stdin)
    options = EngineOptions(**settings)
    model = ModelDescription(model_config, options.quantization)
    config = resolve_config(model, options, Hardware(**hardware))
    compiler = Compiler(config, config.topology.make_mesh(described_devices(topology)))
    print(json.dumps(dataclasses.asdict(analyze(compiler))))


if __name__ == "__main__":
    _main()
