"""One record for each kind of device, with every default that depends on it."""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True, kw_only=True)
class Platform:
    """A JAX back end. The defaults are those of an accelerator that we have no kernels for."""

    name: str
    kernels: str = "xla"  # What attention_backend and matmul_backend choose for "auto".
    max_num_seqs: int = 256
    max_num_batched_tokens: int = 2048
    min_page_size: int = 64
    min_bucket: int = 16  # An accelerator takes as long for one row as for 16.
    ridge_tokens: int = 200  # Multiplying this many by a 16-bit weight takes as long as reading it.
    float16: Literal["fast", "slow", "refused"] = "fast"
    nests_loops: bool = True  # Whether a repeating pattern of layers is a loop within a loop.
    # For each of the engine's programs. A flag would change the rest of the process too.
    compiler_options: dict[str, Any] = field(default_factory=dict)
    # For the memory plan: how many copies its compiler keeps alive, and what its libraries take.
    logits_copies: float = 8.3  # An upper limit on a TPU; see docs/hardware.md.
    activation_copies: float = 2
    float32_activation_copies: float = 2
    workspace_bytes: int = 0

    @property
    def is_cpu(self) -> bool:
        """Its devices share the host's memory, and have no links between them."""
        return self.name == "cpu"


CPU = Platform(
    name="cpu",
    kernels="cpu",
    max_num_seqs=64,
    max_num_batched_tokens=512,
    min_page_size=16,
    min_bucket=1,
    ridge_tokens=5,
    float16="slow",
    activation_copies=3.2,  # It also writes out each array that one of its kernels reads.
    float32_activation_copies=3.2,
)
TPU = Platform(name="tpu", kernels="tpu", min_page_size=128, float16="refused")
GPU = Platform(
    name="gpu",
    kernels="cuda",
    nests_loops=False,  # XLA reads weights in place only if one loop's counter locates them.
    compiler_options={
        # cuBLAS reads a layer's weights where they lie in their stack. Triton may copy them.
        "xla_gpu_enable_triton_gemm": False,
        # The plan has made room for the step. This pass counts the donated cache against a limit of
        # its own, and on a full card it would compute some matmuls twice.
        "xla_disable_hlo_passes": "rematerialization",
    },
    logits_copies=3.05,
    float32_activation_copies=3.2,
    workspace_bytes=32 * 2**20,  # For cuBLAS.
)


def get_platform(name: str) -> Platform:
    return next((each for each in (CPU, TPU, GPU) if each.name == name), Platform(name=name))
