"""Devices that are only described. A vendor's compiler can build programs for them anywhere."""

import jax
from jax.experimental import topologies

from jax_engine.pallas_kernels.gpu_generations import Gpu
from jax_engine.platforms.chips import GIB, GPUS, Chip

# XLA's GpuTargetConfigProto. The sizes that are the same for every card only steer its cost model.
_GPU_TARGET = """
platform_name: "CUDA"
device_description_str: "{kind}"
dnn_version_info {{ major: 9 minor: 12 }}
gpu_device_info {{
  cuda_compute_capability {{ major: {major} minor: {minor} {features} }}
  driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0"
  dnn_version: "9.12.0"
  device_memory_size: {memory} memory_bandwidth: {bandwidth} l2_cache_size: 41943040
  core_count: {cores} fpus_per_core: 128 clock_rate_ghz: 1.7
  shared_memory_per_block: 49152 shared_memory_per_block_optin: {shared}
  shared_memory_per_core: {shared_per_core}
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
}}
"""


def described_devices(topology: str) -> list[jax.Device]:
    """`topology` is libtpu's name for a slice, such as v6e:2x2, or a card and a count: h100:4.

    Mosaic GPU keeps the first card that a process compiles for.
    """
    kind, _, count = topology.partition(":")
    if kind in GPUS:
        target = _gpu_target(GPUS[kind])
        found = topologies.get_topology_desc(
            kind, "cuda", target_config=target, topology=f"1x1x{count}"
        )
    else:
        # A v4 chip's two cores work as one device, but are described as two unless asked.
        style = {"chip_config_name": "megacore"} if kind == "v4" else {}
        found = topologies.get_topology_desc(topology, "tpu", **style)
    return list(found.devices)


def _gpu_target(chip: Chip) -> str:
    gpu = Gpu.of(chip.generation, chip.cores)
    return _GPU_TARGET.format(
        kind=chip.kinds[0],
        major=gpu.capability[0],
        minor=gpu.capability[1],
        features="feature_extension: ACCELERATED_FEATURES" * gpu.has_tma,
        memory=int(chip.memory_gib * GIB),
        bandwidth=int(chip.bandwidth),
        cores=chip.cores,
        shared=gpu.shared_bytes,
        shared_per_core=gpu.shared_bytes + 1024,
    )
