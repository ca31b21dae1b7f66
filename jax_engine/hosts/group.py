"""The processes of a group: their messages, their heartbeats, and how the group ends."""

import contextlib
import os
import queue
import threading
from collections.abc import Callable
from typing import Any

from jax_engine.console import logger
from jax_engine.errors import EngineDeadError
from jax_engine.hosts.link import Link, frame
from jax_engine.peers import Peers

# A process that waits in a collective for a lost host cannot be woken, only ended.
EXIT_SECONDS = 10
_BEATS_PER_TIMEOUT = 10
_DATA, _BEAT, _FAILURE, _GOODBYE = "data", "beat", "failure", "goodbye"


class Group:
    """The leader has a link to each follower, and a follower has one to the leader."""

    def __init__(self, peers: Peers, links: dict[int, Link], timeout: float) -> None:
        self.peers, self.is_leader = peers, peers.process_id == 0
        self.on_failure: Callable[[str], None] = lambda cause: None
        self.ends_process = False  # Once JAX's runtime joins the hosts.
        self._links, self._timeout = links, timeout
        self._inboxes = {rank: queue.SimpleQueue[Any]() for rank in links}
        self._cause: str | None = None
        self._lock = threading.Lock()
        self._is_over = threading.Event()
        for rank, link in links.items():
            link.socket.settimeout(timeout)
            for work in (self._listen, self._beat):
                threading.Thread(target=work, args=[rank], daemon=True).start()

    def send(self, message: object) -> None:
        """To every follower, or to the leader."""
        self.check()
        framed = frame((_DATA, message))
        for rank, link in self._links.items():
            try:
                link.send(framed)
            except OSError as error:
                raise self.explain(self._loss(rank, error)) from None

    def receive(self, rank: int = 0) -> Any:
        self.check()
        if isinstance(message := self._inboxes[rank].get(), EngineDeadError):
            self._inboxes[rank].put(message)
            raise message
        return message

    def share(self, value: object) -> list[Any]:
        """Every rank calls it, and gets every rank's value."""
        if not self.is_leader:
            self.send(value)
            return self.receive()
        values = [value, *map(self.receive, sorted(self._links))]
        self.send(values)
        return values

    def check(self) -> None:
        if self._cause is not None:
            raise EngineDeadError(self._cause)

    def explain(self, cause: str) -> EngineDeadError:
        """Ends the group. The error that was seen may only be an echo of another rank's."""
        self._is_over.wait(1)
        self.fail(cause)
        return EngineDeadError(self._cause)

    def fail(self, cause: str) -> None:
        """Tells every rank. The first cause stands."""
        with self._lock:
            if self._is_over.is_set():
                self._cause = self._cause or cause
                return
            self._cause = cause
            self._is_over.set()
        if self.ends_process:
            logger.error("jax-engine: the group has ended: %s", cause)
            end = threading.Timer(EXIT_SECONDS, os._exit, [1])
            end.daemon = True
            end.start()
        self._tell_all((_FAILURE, cause))
        for inbox in self._inboxes.values():
            inbox.put(EngineDeadError(cause))
        self.on_failure(cause)

    def leave(self) -> None:
        """So that the others do not take the end of this process for a failure."""
        if not self._is_over.is_set():
            self._is_over.set()
            self._tell_all((_GOODBYE, None))

    def _tell_all(self, message: tuple[str, str | None]) -> None:
        def tell(link: Link) -> None:
            with contextlib.suppress(OSError):
                link.send(frame(message))

        # Each on a thread, because a host that is frozen may take no more bytes.
        for link in self._links.values():
            try:
                (thread := threading.Thread(target=tell, args=[link], daemon=True)).start()
                thread.join(0.1)
            except RuntimeError:  # Python starts no thread while it exits.
                tell(link)

    def _listen(self, rank: int) -> None:
        try:
            while True:
                kind, content = self._links[rank].receive()
                if kind == _DATA:
                    self._inboxes[rank].put(content)
                elif kind == _FAILURE:
                    return self.fail(content)
                elif kind == _GOODBYE:
                    return self._inboxes[rank].put(EngineDeadError(f"rank {rank} has exited"))
        except OSError as error:
            self.fail(self._loss(rank, error))

    def _beat(self, rank: int) -> None:
        with contextlib.suppress(OSError):  # The listener finds out too.
            while not self._is_over.wait(min(1, self._timeout / _BEATS_PER_TIMEOUT)):
                self._links[rank].send(frame((_BEAT, None)))

    def _loss(self, rank: int, error: OSError) -> str:
        if isinstance(error, TimeoutError):
            return f"rank {rank} was silent for peer_timeout ({self._timeout:g} seconds)"
        return f"rank {rank} was lost: {error.strerror or error}"
