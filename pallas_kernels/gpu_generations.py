"""What the CUDA kernels need to know of a card."""

from dataclasses import dataclass

AMPERE, ADA, HOPPER = (8, 0), (8, 9), (9, 0)
# The most shared memory that one thread block may ask for, by compute capability.
_SHARED_KIB: dict[tuple[int, ...], int] = {
    (7, 5): 64,
    (8, 0): 163,
    (8, 7): 163,
    (9, 0): 227,
    (10, 0): 227,
    (10, 3): 227,
}
_LEAST_SHARED_KIB = 99


@dataclass(frozen=True)
class Gpu:
    """An NVIDIA card's compute capability and size."""

    capability: tuple[int, ...]
    cores: int  # Streaming multiprocessors.

    @classmethod
    def of(cls, compute_capability: str, cores: int) -> "Gpu":
        return cls(tuple(map(int, compute_capability.split("."))), cores)

    @property
    def has_tma(self) -> bool:
        """Otherwise a kernel copies to shared memory with cp.async."""
        return self.capability >= HOPPER

    @property
    def has_wgmma(self) -> bool:
        """Otherwise a kernel multiplies with mma, whose operands are all in registers."""
        return self.capability == HOPPER

    @property
    def shared_bytes(self) -> int:
        return 1024 * _SHARED_KIB.get(self.capability, _LEAST_SHARED_KIB)

    @property
    def buffer_bytes(self) -> int:
        """For a thread block's buffers. The rest is for barriers and alignment."""
        return self.shared_bytes - 3 * 1024

    @property
    def thread_blocks(self) -> int:
        """Enough to fill the card: two on a multiprocessor, so one works while the other waits."""
        return 2 * self.cores


H100 = Gpu(HOPPER, 132)
