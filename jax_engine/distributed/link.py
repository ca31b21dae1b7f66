"""A connection between the leader and one follower, which carries whole messages."""

import contextlib
import socket
import struct
import threading
from typing import Any

from jax_engine.distributed.messages import MalformedMessageError, decode, encode

_LENGTH = struct.Struct("<Q")
_PIECE_BYTES = 2**24


def frame(message: object) -> bytes:
    data = encode(message)
    return _LENGTH.pack(len(data)) + data


class Link:
    """A socket with framed messages. Any failure is an OSError, and silence a TimeoutError."""

    def __init__(self, connection: socket.socket, timeout: float) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.settimeout(timeout)
        self.socket = connection
        self._reader = connection.makefile("rb")
        self._sending = threading.Lock()

    def send(self, framed: bytes) -> None:
        with self._sending:
            self.socket.sendall(framed)

    def receive(self, most_bytes: int) -> Any:
        [size] = _LENGTH.unpack(self.read(_LENGTH.size))
        if size > most_bytes:
            raise MalformedMessageError(f"it sent a message of {size} bytes, over {most_bytes}")
        return decode(self.read(size))

    def read(self, size: int) -> bytes:
        if size > _PIECE_BYTES:  # Allocates as bytes arrive, since the length may be false.
            starts = range(0, size, _PIECE_BYTES)
            return b"".join(self.read(min(_PIECE_BYTES, size - start)) for start in starts)
        if len(data := self._reader.read(size)) < size:
            raise ConnectionError("its connection closed")
        return data

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self._reader.close()
        self.socket.close()
