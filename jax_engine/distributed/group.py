"""The processes of a group: their messages, their heartbeats, and how the group ends."""

import contextlib
import os
import queue
import threading
from collections.abc import Callable
from typing import Any

from jax_engine.console import logger
from jax_engine.distributed.link import Link, frame
from jax_engine.distributed.messages import MalformedMessageError
from jax_engine.errors import EngineDeadError
from jax_engine.utils.peers import Peers

# A process that waits in a collective for a lost host cannot be woken, only ended.
EXIT_SECONDS = 10
_BEATS_PER_TIMEOUT = 10
# A follower sends only facts about itself. The leader's outputs are as large as a caller asks.
_FOLLOWER_BYTES, _LEADER_BYTES = 2**26, 2**40


class Group:
    """The control channel between hosts: a link from the leader to each follower."""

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
            for work in (self._listen, self._send_heartbeats):
                threading.Thread(target=work, args=[rank], daemon=True).start()

    def send(self, message: object) -> None:
        """To every follower, or to the leader."""
        self.check()
        framed = frame(["data", message])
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

    def all_gather(self, value: object) -> list[Any]:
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
        """Ends the group. It first waits briefly, as the cause may be another rank's failure."""
        self._is_over.wait(1)
        self.fail(cause)
        return EngineDeadError(self._cause)

    def fail(self, cause: str) -> None:
        """Tells every rank. The first cause is kept."""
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
        self._tell_all(["failure", cause])
        for inbox in self._inboxes.values():
            inbox.put(EngineDeadError(cause))
        self.on_failure(cause)

    def leave(self) -> None:
        """So that the others do not take the end of this process for a failure."""
        if not self._is_over.is_set():
            self._is_over.set()
            self._tell_all(["goodbye"])

    def _tell_all(self, message: list[str]) -> None:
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
        link, inbox = self._links[rank], self._inboxes[rank]
        try:
            while True:
                match link.receive(_FOLLOWER_BYTES if self.is_leader else _LEADER_BYTES):
                    case [str("data"), content]:
                        inbox.put(content)
                    case [str("beat")]:
                        pass
                    case [str("failure"), str(cause)]:
                        return self.fail(cause)
                    case [str("goodbye")]:
                        return inbox.put(EngineDeadError(f"rank {rank} has exited"))
                    case _:
                        raise MalformedMessageError("it sent a message of no known kind")
        except OSError as error:
            self.fail(self._loss(rank, error))
        except MemoryError:
            self.fail(f"a message from rank {rank} does not fit in memory")

    def _send_heartbeats(self, rank: int) -> None:
        with contextlib.suppress(OSError):  # The listener finds out too.
            while not self._is_over.wait(min(1, self._timeout / _BEATS_PER_TIMEOUT)):
                self._links[rank].send(frame(["beat"]))

    def _loss(self, rank: int, error: OSError) -> str:
        if isinstance(error, TimeoutError):
            return f"rank {rank} was silent for peer_timeout ({self._timeout:g} seconds)"
        return f"rank {rank} was lost: {error.strerror or error}"
