from dataclasses import dataclass

GIB = 2**30


@dataclass(frozen=True)
class Chip:
    """What a kind of accelerator offers, for each JAX device."""

    platform: str
    kinds: tuple[str, ...]  # Each device_kind that JAX may give it.
    memory_gib: float  # What programs can use.
    bandwidth: float  # Bytes a second.
    flops: float  # In 16 bits, without sparsity.
    generation: str  # What kernels go by: a TPU's name, or a GPU's compute capability.
    cores: int = 0  # A GPU's streaming multiprocessors.


# The memory is what the TPU compiler allows, and the rest is tested against JAX's own table.
# A v7x chip is two devices.
TPUS = {
    "v4": Chip("tpu", ("TPU v4",), 30.75, 1230e9, 275e12, "v4"),
    "v5e": Chip("tpu", ("TPU v5 lite", "TPU v5e"), 15.75, 820e9, 197e12, "v5e"),
    "v5p": Chip("tpu", ("TPU v5", "TPU v5p"), 95.73, 2460e9, 459e12, "v5p"),
    "v6e": Chip("tpu", ("TPU v6 lite", "TPU v6e"), 31.24, 1638e9, 918e12, "v6e"),
    "v7x": Chip("tpu", ("TPU7x", "TPU7"), 94.74, 7380e9 / 2, 2307e12 / 2, "v7x"),
}
# The memory is what CUDA reports, which is less than nvidia-smi shows. The speeds are NVIDIA's. The
# rows from the A100 on agree with XLA's descriptions, in xla/backends/gpu/target_config/specs.
GPUS = {
    "t4": Chip("gpu", ("Tesla T4",), 14.6, 320e9, 65e12, "7.5", 40),
    "l4": Chip("gpu", ("NVIDIA L4",), 22.0, 300e9, 121e12, "8.9", 58),
    "a10g": Chip("gpu", ("NVIDIA A10G",), 22.0, 600e9, 70e12, "8.6", 80),
    "l40s": Chip("gpu", ("NVIDIA L40S",), 44.5, 864e9, 362e12, "8.9", 142),
    "rtx3090": Chip("gpu", ("NVIDIA GeForce RTX 3090",), 23.6, 936e9, 71e12, "8.6", 82),
    "rtx4090": Chip("gpu", ("NVIDIA GeForce RTX 4090",), 23.9, 1008e9, 165e12, "8.9", 128),
    "a100-40gb": Chip("gpu", ("NVIDIA A100-SXM4-40GB",), 39.3, 1555e9, 312e12, "8.0", 108),
    "a100-80gb": Chip("gpu", ("NVIDIA A100-SXM4-80GB",), 79.2, 2039e9, 312e12, "8.0", 108),
    "h100": Chip("gpu", ("NVIDIA H100 80GB HBM3",), 79.1, 3350e9, 989e12, "9.0", 132),
    "h200": Chip("gpu", ("NVIDIA H200",), 139.8, 4800e9, 989e12, "9.0", 132),
    "b200": Chip("gpu", ("NVIDIA B200",), 178.3, 7672e9, 2250e12, "10.0", 148),
}


def chip_of(device_kind: str) -> Chip | None:
    """Only by its whole name: an H100 PCIe, a GH200 or a v4 lite has other figures."""
    chips = (*TPUS.values(), *GPUS.values())
    return next((chip for chip in chips if device_kind in chip.kinds), None)
