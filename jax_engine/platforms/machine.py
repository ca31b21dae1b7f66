import contextlib
import re
from dataclasses import dataclass
from pathlib import Path

_GOOGLE = "0x1ae0"
# Google's disks and network cards have the same vendor.
_TPU_DEVICES = ("0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076")
_TPU_FILE = re.compile(r"/dev/(accel|vfio/)[0-9]+")


@dataclass(frozen=True)
class Machine:
    """What Linux shows of this machine's accelerators, whether or not JAX can use them."""

    root: Path = Path("/")

    def tpu_chips(self) -> int:
        return sum(
            text_of(card / "vendor") == _GOOGLE and text_of(card / "device") in _TPU_DEVICES
            for card in self.root.glob("sys/bus/pci/devices/*")
        )

    def has_nvidia_gpu(self) -> bool:
        return (self.root / "dev/nvidiactl").exists()

    def tpu_holders(self) -> dict[int, str]:
        """The names of the processes that have a TPU open, if we may look at them."""
        holders = {}
        for process in self.root.glob("proc/[0-9]*"):
            with contextlib.suppress(OSError):  # It has ended, or is another user's.
                targets = map(_target, (process / "fd").iterdir())
                if any(map(_TPU_FILE.fullmatch, targets)):
                    holders[int(process.name)] = text_of(process / "comm")
        return holders


def text_of(path: Path) -> str:
    """Empty if the system does not have it."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _target(link: Path) -> str:
    try:
        return str(link.readlink())
    except OSError:
        return ""
