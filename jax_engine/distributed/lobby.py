"""The leader's open connections while the group gathers. None of them can hold up another."""

import contextlib
import selectors
import socket
import time
from dataclasses import dataclass, field

from jax_engine.distributed import handshake
from jax_engine.distributed.link import frame
from jax_engine.utils.peers import Peers

SPARE_PLACES = 128


@dataclass(eq=False)
class Guest:
    connection: socket.socket
    host: str
    challenge: bytes = field(default_factory=handshake.new_challenge)
    heard: bytes = b""
    # Known once it has passed the handshake.
    rank: int = 0
    size: int = 0
    greeted_at: float = 0


class Lobby:
    def __init__(self, listener: socket.socket, peers: Peers, secret: bytes) -> None:
        self.greeted: list[Guest] = []  # Those that passed the handshake, in that order.
        self.last_refusal: str | None = None
        self._unproven: list[Guest] = []
        self._listener, self._size, self._secret = listener, peers.num_processes, secret
        self._selector = selectors.DefaultSelector()
        listener.setblocking(False)
        self._selector.register(listener, selectors.EVENT_READ)

    def wait(self, seconds: float) -> None:
        """Returns as soon as anything has happened."""
        ready = [key.data for key, _ in self._selector.select(seconds)]
        for guest in filter(None, ready):
            self._hear(guest)
        if None in ready:
            self._accept()

    def release(self, guest: Guest) -> socket.socket:
        """Its connection is then the caller's."""
        (self.greeted if guest in self.greeted else self._unproven).remove(guest)
        self._selector.unregister(guest.connection)
        return guest.connection

    def turn_away(self, guest: Guest, cause: str) -> None:
        """For one that has passed the handshake, and waits to hear whether the group stands."""
        self._drop(guest, frame(cause))

    def close(self) -> None:
        for guest in (*self._unproven, *self.greeted):
            self._drop(guest)
        self._selector.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):  # One that has gone is dropped when it is heard.
            connection, (host, *_) = self._listener.accept()
            connection.setblocking(False)
            self._unproven.append(guest := Guest(connection, host))
            self._selector.register(connection, selectors.EVENT_READ, guest)
            connection.sendall(guest.challenge)
        if len(self._unproven) > self._size + SPARE_PLACES:
            self._drop(self._unproven[0])  # If that was a follower, it tries again.

    def _hear(self, guest: Guest) -> None:
        try:
            data = guest.connection.recv(handshake.GREETING_BYTES - len(guest.heard) or 1)
            # After its greeting a follower is silent, so this one has gone, or is no follower.
            if not data or guest in self.greeted:
                return self._drop(guest)
            guest.heard += data
            if len(guest.heard) == handshake.GREETING_BYTES:
                self._admit(guest)
        except handshake.HandshakeError as error:
            self.last_refusal = f"a process at {guest.host} {error}"
            self._drop(guest, handshake.REFUSAL)
        except OSError:
            self._drop(guest)

    def _admit(self, guest: Guest) -> None:
        rank, size, reply = handshake.check_greeting(self._secret, guest.challenge, guest.heard)
        guest.connection.sendall(reply)
        if not 0 < rank < self._size:
            self.last_refusal = (
                f"a process at {guest.host} has process_id={rank} and num_processes={size}, "
                f"and rank 0 has {self._size}"
            )
            self.turn_away(guest, self.last_refusal)
        elif len(self.greeted) < self._size + SPARE_PLACES:
            guest.rank, guest.size, guest.greeted_at = rank, size, time.monotonic()
            self._unproven.remove(guest)
            self.greeted.append(guest)
        else:
            self._drop(guest)

    def _drop(self, guest: Guest, last_words: bytes = b"") -> None:
        with self.release(guest) as connection, contextlib.suppress(OSError):
            connection.sendall(last_words)
