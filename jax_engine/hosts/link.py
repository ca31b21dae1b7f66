"""A connection between the leader and one follower, which carries whole messages."""

import contextlib
import io
import pickle
import socket
import struct
import threading
from typing import Any

_LENGTH = struct.Struct("<Q")
# Only plain data is unpickled, so whoever reaches the port cannot make this process run code.
_CLASSES = {
    "jax_engine.device.programs": ("Program",),
    "jax_engine.device.slot_tables": ("SlotEntries",),
    "jax_engine.outputs": (
        *("RequestOutput", "CompletionOutput", "Logprob"),
        *("PoolingRequestOutput", "PoolingOutput"),
    ),
    "jax_engine.scheduling.runner_interface": ("TokenMask",),
    "numpy": ("dtype", "ndarray"),
    "numpy._core.multiarray": ("_reconstruct", "scalar"),
    "numpy._core.numeric": ("_frombuffer",),
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _CLASSES.get(module, ()):
            raise pickle.UnpicklingError(f"{module}.{name} is not part of the protocol")
        return super().find_class(module, name)


def frame(message: object) -> bytes:
    data = pickle.dumps(message, protocol=5)
    return _LENGTH.pack(len(data)) + data


class Link:
    """Every failure is an OSError. It is a TimeoutError if the other side was silent."""

    def __init__(self, connection: socket.socket, timeout: float) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.settimeout(timeout)
        self.socket = connection
        self._reader = connection.makefile("rb")
        self._sending = threading.Lock()

    def send(self, framed: bytes) -> None:
        with self._sending:
            self.socket.sendall(framed)

    def receive(self, most_bytes: int = 2**40) -> Any:
        [size] = _LENGTH.unpack(self._read(_LENGTH.size))
        if size > most_bytes:
            raise ConnectionError("it does not speak jax-engine's protocol")
        data = self._read(size)
        try:
            return _Unpickler(io.BytesIO(data)).load()
        except Exception as error:  # Damaged pickles raise anything.
            raise ConnectionError(f"it sent a message that cannot be read: {error}") from None

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self._reader.close()
        self.socket.close()

    def _read(self, size: int) -> bytes:
        if len(data := self._reader.read(size)) < size:
            raise ConnectionError("its connection closed")
        return data
