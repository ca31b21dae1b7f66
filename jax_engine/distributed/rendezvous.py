"""Connects each follower to the leader, before JAX starts.

JAX's own runtime would only say that a barrier timed out. This names the rank and the cause, and
then leaves the same port to JAX.
"""

import contextlib
import socket
import time
from typing import Any

from jax_engine.console import logger
from jax_engine.distributed import handshake
from jax_engine.distributed.link import Link, frame
from jax_engine.distributed.lobby import SPARE_PLACES, Lobby, PendingPeer
from jax_engine.errors import EngineDeadError
from jax_engine.utils.peers import Peers

_GREETING_SECONDS = 5
# A process that does not fit may be a stray. It ends the start only if it stays for this long, and
# the group is not whole by then.
_OBJECTION_SECONDS = 2
_RETRY_SECONDS = 0.2
_VERDICT_BYTES = 2**20


def meet(peers: Peers, timeout: float, secret: bytes = b"") -> dict[int, Link]:
    """The links, by the rank at the other end."""
    deadline = time.monotonic() + timeout
    if peers.process_id != 0:
        return {0: _join(peers, secret, deadline, timeout)}
    with (
        _listen(peers, deadline) as listener,
        contextlib.closing(Lobby(listener, peers, secret)) as lobby,
    ):
        return _gather(lobby, peers, deadline, timeout)


def resolve(address: str | None) -> tuple[socket.AddressFamily, Any]:
    host, _, port = str(address).rpartition(":")
    family, *_, place = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)[0]
    return family, place


def _listen(peers: Peers, deadline: float) -> socket.socket:
    backlog = peers.num_processes + SPARE_PLACES
    while True:
        try:
            family, place = resolve(peers.coordinator_address)
            return socket.create_server(place, family=family, backlog=backlog)
        except OSError as error:
            # A new pod's name takes a while to appear in DNS.
            if not isinstance(error, socket.gaierror) or time.monotonic() > deadline:
                raise EngineDeadError(
                    f"rank 0 cannot listen at {peers.coordinator_address}: {error.strerror}"
                ) from None
        time.sleep(_RETRY_SECONDS)


def _gather(lobby: Lobby, peers: Peers, deadline: float, timeout: float) -> dict[int, Link]:
    has_warned = False
    while True:
        members, conflicts = _partition(lobby.greeted, peers)
        if not (absent := set(range(1, peers.num_processes)) - members.keys()):
            break
        first = next(iter(conflicts), None)
        end = min(deadline, first.greeted_at + _OBJECTION_SECONDS) if first else deadline
        if (remaining := end - time.monotonic()) <= 0:
            problem = conflicts[first] if first else _absence(absent, timeout, lobby.last_refusal)
            for peer in list(lobby.greeted):
                lobby.reject(peer, problem)
            raise EngineDeadError(problem)
        lobby.wait(remaining)
        if lobby.last_refusal and not has_warned:  # Once, so that strangers cannot fill the log.
            logger.warning("jax-engine: %s, and was turned away", lobby.last_refusal)
            has_warned = True

    for peer, conflict in conflicts.items():
        logger.warning("jax-engine: a process at %s was turned away: %s", peer.host, conflict)
        lobby.reject(peer, conflict)
    links = {rank: Link(lobby.release(each), _GREETING_SECONDS) for rank, each in members.items()}
    for link in links.values():
        with contextlib.suppress(OSError):  # The group will find that it has gone.
            link.send(frame(None))
    return links


def _partition(
    greeted: list[PendingPeer], peers: Peers
) -> tuple[dict[int, PendingPeer], dict[PendingPeer, str]]:
    """Those that fit, by rank, and why each of the others does not."""
    members: dict[int, PendingPeer] = {}
    conflicts = {}
    for peer in greeted:
        if peer.size != peers.num_processes:
            conflicts[peer] = (
                f"rank {peer.rank} has num_processes={peer.size}, "
                f"and rank 0 has {peers.num_processes}"
            )
        elif members.setdefault(peer.rank, peer) is not peer:
            conflicts[peer] = f"two processes have process_id={peer.rank}"
    return members, conflicts


def _absence(absent: set[int], timeout: float, refusal: str | None) -> str:
    ranks = ", ".join(map(str, sorted(absent)))
    problem = f"rank {ranks} did not join within join_timeout ({timeout:g} seconds)"
    return problem if refusal is None else f"{problem}; {refusal}"


def _join(peers: Peers, secret: bytes, deadline: float, timeout: float) -> Link:
    while True:
        try:
            link = _connect(peers, secret)
            break
        except handshake.HandshakeError as error:
            raise EngineDeadError(f"rank 0 at {peers.coordinator_address} {error}") from None
        except OSError as error:
            if time.monotonic() > deadline:
                raise EngineDeadError(
                    f"rank 0 did not answer at {peers.coordinator_address} within join_timeout "
                    f"({timeout:g} seconds): {error.strerror or error}"
                ) from None
        time.sleep(_RETRY_SECONDS)
    # The leader is there, so its deadline comes first, and it will say who is absent.
    link.socket.settimeout(timeout + _GREETING_SECONDS)
    try:
        problem = link.receive(_VERDICT_BYTES)
    except OSError as error:
        problem = f"rank 0 was lost while the group gathered: {error}"
    if problem is not None:
        link.close()
        raise EngineDeadError(problem)
    return link


def _connect(peers: Peers, secret: bytes) -> Link:
    _, place = resolve(peers.coordinator_address)
    link = Link(socket.create_connection(place[:2], _GREETING_SECONDS), _GREETING_SECONDS)
    try:
        if link.socket.getsockname() == link.socket.getpeername():  # TCP can connect to itself.
            raise ConnectionRefusedError("nothing listens there")
        handshake.greet(link, peers, secret)
    except BaseException:
        link.close()
        raise
    return link
