"""What the accelerators offer, for each JAX device."""

import re
from dataclasses import dataclass

GIB = 2**30
HOPPER = "9.0"


@dataclass(frozen=True)
class Chip:
    platform: str
    kind: str  # A part of JAX's device_kind.
    memory_gib: float  # What programs can use.
    bandwidth: float  # Bytes a second.
    flops: float  # In 16 bits, without sparsity.
    generation: str = ""  # What kernels go by: a TPU's name, or a GPU's compute capability.


# The memory is what the TPU compiler allows. A v7x chip is two devices.
TPUS = {
    "v4": Chip("tpu", "TPU v4", 30.75, 1230e9, 275e12, "v4"),
    "v5e": Chip("tpu", "TPU v5 lite", 15.75, 820e9, 197e12, "v5e"),
    "v5p": Chip("tpu", "TPU v5", 95.73, 2765e9, 459e12, "v5p"),
    "v6e": Chip("tpu", "TPU v6 lite", 31.24, 1638e9, 918e12, "v6e"),
    "v7x": Chip("tpu", "TPU7x", 94.74, 7380e9 / 2, 2307e12 / 2, "v7x"),
}
# NVIDIA's figures, for the SXM boards where there is a choice.
GPUS = {
    "t4": Chip("gpu", "T4", 15, 320e9, 65e12),
    "l4": Chip("gpu", "L4", 22.4, 300e9, 121e12),
    "a10g": Chip("gpu", "A10G", 22.4, 600e9, 70e12),
    "l40s": Chip("gpu", "L40S", 44.9, 864e9, 362e12),
    "rtx3090": Chip("gpu", "RTX 3090", 24, 936e9, 71e12),
    "rtx4090": Chip("gpu", "RTX 4090", 23.9, 1008e9, 165e12),
    "a100-40gb": Chip("gpu", "A100-SXM4-40GB", 40, 1555e9, 312e12),
    "a100-80gb": Chip("gpu", "A100-SXM4-80GB", 80, 2039e9, 312e12),
    "h100": Chip("gpu", "H100 80GB", 79.6, 3350e9, 989e12, HOPPER),
    "h200": Chip("gpu", "H200", 140.4, 4800e9, 989e12, HOPPER),
    "b200": Chip("gpu", "B200", 179, 8000e9, 2250e12),
}


def chip_of(device_kind: str) -> Chip | None:
    chips = (*TPUS.values(), *GPUS.values())
    known = (chip for chip in chips if re.search(rf"{chip.kind}(?![0-9])", device_kind))
    return max(known, key=lambda chip: len(chip.kind), default=None)
