"""Connects each follower to the leader, before JAX starts.

JAX's own runtime would only say that a barrier timed out. This names the rank and the cause, and
then leaves the same port to JAX.
"""

import contextlib
import socket
import time
from typing import Any

from jax_engine.errors import EngineDeadError
from jax_engine.hosts.link import Link, frame
from jax_engine.peers import Peers

_GREETING = "jax-engine"
_GREETING_BYTES = 1024
_GREETING_SECONDS = 5
_RETRY_SECONDS = 0.2


def meet(peers: Peers, timeout: float) -> dict[int, Link]:
    """The links, by the rank at the other end."""
    deadline = time.monotonic() + timeout
    if peers.process_id == 0:
        return _gather(peers, deadline, timeout)
    return {0: _join(peers, deadline, timeout)}


def resolve(address: str | None) -> tuple[socket.AddressFamily, Any]:
    host, _, port = str(address).rpartition(":")
    family, *_, place = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)[0]
    return family, place


def _gather(peers: Peers, deadline: float, timeout: float) -> dict[int, Link]:
    links: dict[int, Link] = {}
    greeted: list[Link] = []
    problem = None
    with _listen(peers, deadline) as listener:
        while problem is None and (absent := set(range(1, peers.num_processes)) - links.keys()):
            if (remaining := deadline - time.monotonic()) <= 0:
                ranks = ", ".join(map(str, sorted(absent)))
                problem = f"rank {ranks} did not join within join_timeout ({timeout:g} seconds)"
                break
            listener.settimeout(remaining)
            with contextlib.suppress(TimeoutError):
                link = Link(listener.accept()[0], min(remaining, _GREETING_SECONDS))
                if (greeting := _greeting_on(link)) is not None:
                    greeted.append(link)
                    problem = _objection(*greeting, peers, links)
                    links[greeting[0]] = link
    for link in greeted:
        with contextlib.suppress(OSError):  # The group will find that it has gone.
            link.send(frame(problem))
        if problem is not None:
            link.close()
    if problem is not None:
        raise EngineDeadError(problem)
    return links


def _listen(peers: Peers, deadline: float) -> socket.socket:
    while True:
        try:
            family, place = resolve(peers.coordinator_address)
            return socket.create_server(place, family=family, backlog=peers.num_processes + 16)
        except OSError as error:
            # A new pod's name takes a while to appear in DNS.
            if not isinstance(error, socket.gaierror) or time.monotonic() > deadline:
                raise EngineDeadError(
                    f"rank 0 cannot listen at {peers.coordinator_address}: {error.strerror}"
                ) from None
        time.sleep(_RETRY_SECONDS)


def _greeting_on(link: Link) -> tuple[int, int] | None:
    """The rank and the group's size. Whatever else connects, such as a probe, is dropped."""
    with contextlib.suppress(OSError):
        match link.receive(_GREETING_BYTES):
            case (str(word), int(rank), int(size)) if word == _GREETING:
                return rank, size
    link.close()
    return None


def _objection(rank: int, size: int, peers: Peers, links: dict[int, Link]) -> str | None:
    if size != peers.num_processes:
        return f"rank {rank} has num_processes={size}, and rank 0 has {peers.num_processes}"
    return f"two processes have process_id={rank}" if rank in links else None


def _join(peers: Peers, deadline: float, timeout: float) -> Link:
    while True:
        try:
            _, place = resolve(peers.coordinator_address)
            connection = socket.create_connection(place[:2], _GREETING_SECONDS)
            if connection.getsockname() != connection.getpeername():  # TCP can connect to itself.
                break
            connection.close()
        except OSError as error:
            if time.monotonic() > deadline:
                raise EngineDeadError(
                    f"rank 0 did not answer at {peers.coordinator_address} within join_timeout "
                    f"({timeout:g} seconds): {error.strerror or error}"
                ) from None
        time.sleep(_RETRY_SECONDS)
    # The leader is there, so its deadline comes first, and it will say who is absent.
    link = Link(connection, timeout + _GREETING_SECONDS)
    try:
        link.send(frame((_GREETING, peers.process_id, peers.num_processes)))
        problem = link.receive(2**20)
    except OSError as error:
        problem = f"rank 0 was lost while the group gathered: {error}"
    if problem is not None:
        link.close()
        raise EngineDeadError(problem)
    return link
