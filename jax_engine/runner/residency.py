"""A CPU's pool gets its memory page by page, which slows the first steps that use each."""

import ctypes
import mmap
import sys

import jax

_MADV_POPULATE_WRITE = 23  # From Linux 5.14. An older one refuses it, which costs only that time.


def host_ranges(arrays: object) -> list[range]:
    """The addresses of those arrays that are on a CPU."""
    shares = (each.data for array in jax.tree.leaves(arrays) for each in array.addressable_shards)
    return [
        range(start := share.unsafe_buffer_pointer(), start + share.nbytes)
        for share in shares
        if share.device.platform == "cpu"
    ]


def make_resident(addresses: range) -> None:
    """It changes no byte, so a step may be running."""
    if sys.platform == "linux":
        start = addresses.start - addresses.start % mmap.PAGESIZE
        size = ctypes.c_size_t(addresses.stop - start)
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), size, _MADV_POPULATE_WRITE)
