"""The leader's open connections during the rendezvous."""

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
class PendingPeer:
    """A connection to rank 0 that has not joined the group yet."""

    connection: socket.socket
    host: str
    challenge: bytes = field(default_factory=handshake.new_challenge)
    received: bytes = b""
    # Known once it has passed the handshake.
    rank: int = 0
    size: int = 0
    greeted_at: float = 0


class Lobby:
    """Accepts connections and runs their handshakes, without blocking on any."""

    def __init__(self, listener: socket.socket, peers: Peers, secret: bytes) -> None:
        self.greeted: list[PendingPeer] = []  # Those that passed the handshake, in that order.
        self.last_refusal: str | None = None
        self._unverified: list[PendingPeer] = []
        self._listener, self._size, self._secret = listener, peers.num_processes, secret
        self._selector = selectors.DefaultSelector()
        listener.setblocking(False)
        self._selector.register(listener, selectors.EVENT_READ)

    def wait(self, seconds: float) -> None:
        """Returns as soon as anything has happened."""
        ready = [key.data for key, _ in self._selector.select(seconds)]
        for peer in filter(None, ready):
            self._read(peer)
        if None in ready:
            self._accept()

    def release(self, peer: PendingPeer) -> socket.socket:
        """Its connection is then the caller's."""
        (self.greeted if peer in self.greeted else self._unverified).remove(peer)
        self._selector.unregister(peer.connection)
        return peer.connection

    def reject(self, peer: PendingPeer, cause: str) -> None:
        """For a peer that has passed the handshake, and waits for the rendezvous' result."""
        self._drop(peer, frame(cause))

    def close(self) -> None:
        for peer in (*self._unverified, *self.greeted):
            self._drop(peer)
        self._selector.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):  # One that has gone is dropped when it is read.
            connection, (host, *_) = self._listener.accept()
            connection.setblocking(False)
            self._unverified.append(peer := PendingPeer(connection, host))
            self._selector.register(connection, selectors.EVENT_READ, peer)
            connection.sendall(peer.challenge)
        if len(self._unverified) > self._size + SPARE_PLACES:
            self._drop(self._unverified[0])  # If that was a follower, it tries again.

    def _read(self, peer: PendingPeer) -> None:
        try:
            data = peer.connection.recv(handshake.GREETING_BYTES - len(peer.received) or 1)
            # After its greeting a follower is silent, so this one has gone, or is no follower.
            if not data or peer in self.greeted:
                return self._drop(peer)
            peer.received += data
            if len(peer.received) == handshake.GREETING_BYTES:
                self._admit(peer)
        except handshake.HandshakeError as error:
            self.last_refusal = f"a process at {peer.host} {error}"
            self._drop(peer, handshake.REFUSAL)
        except OSError:
            self._drop(peer)

    def _admit(self, peer: PendingPeer) -> None:
        rank, size, reply = handshake.check_greeting(self._secret, peer.challenge, peer.received)
        peer.connection.sendall(reply)
        if not 0 < rank < self._size:
            self.last_refusal = (
                f"a process at {peer.host} has process_id={rank} and num_processes={size}, "
                f"and rank 0 has {self._size}"
            )
            self.reject(peer, self.last_refusal)
        elif len(self.greeted) < self._size + SPARE_PLACES:
            peer.rank, peer.size, peer.greeted_at = rank, size, time.monotonic()
            self._unverified.remove(peer)
            self.greeted.append(peer)
        else:
            self._drop(peer)

    def _drop(self, peer: PendingPeer, message: bytes = b"") -> None:
        with self.release(peer) as connection, contextlib.suppress(OSError):
            connection.sendall(message)
