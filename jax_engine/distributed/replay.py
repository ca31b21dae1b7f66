"""The leader says which programs it runs, and a follower runs the same, in the same order."""

import collections
import contextlib
import hashlib
import itertools
from array import array
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, ClassVar

import jax
import numpy as np

from jax_engine.distributed.group import Group
from jax_engine.errors import EngineDeadError, first_line
from jax_engine.pallas_kernels.settings import own_settings
from jax_engine.programs.base import ProgramKey
from jax_engine.requests.call import Progress
from jax_engine.requests.interface import Request
from jax_engine.runner.runner import ModelRunner

Steps = Generator[Progress, None, None]


class Member:
    """An engine's role in a group of hosts: leader or follower."""

    open_member: ClassVar["Member | None"] = None

    def __init__(self, group: Group, runner: ModelRunner) -> None:
        self.group, self.runner = group, runner
        self._call_numbers = itertools.count()
        # For a follower that hears of a change which its own script has not asked for.
        self.on_weight_change: Callable[[str, Any], None] = lambda method, argument: None
        Member.open_member = self

    def sync_call(self, requests: Sequence[Request[Any]], steps: Steps) -> Steps:
        """A script runs on every host, and each of its calls gives the leader's results."""
        raise NotImplementedError

    def sync_weight_change(self, method: str, argument: object) -> None:
        """Returns when this rank has run all the steps that come before it."""
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """A failed step ends the group, because the hosts are then out of sync."""
        try:
            with own_settings():
                yield
        except EngineDeadError:
            raise
        except BaseException as error:
            cause = f"a step failed on rank {self.group.peers.process_id}: {first_line(error)}"
            raise self.group.explain(cause) from error


def relay_to_followers(group: Group, method: str, *arguments: Any) -> None:
    if method == "run" and (batch := arguments[-1]) is not None:  # Most of it is padding.
        places = np.flatnonzero(batch != 0).astype(np.int32)  # Booleans scan faster.
        arguments = *arguments[:-1], (places, batch[places])
    group.send((method, *arguments))


class Leader(Member):
    """Rank 0, the only one that schedules. It broadcasts each step and its outputs."""

    def sync_call(self, requests: Sequence[Request[Any]], steps: Steps) -> Steps:
        number = next(self._call_numbers)
        self.group.send(("call", number, _digest(requests)))

        def broadcast() -> Steps:
            with contextlib.closing(steps):
                for progress in steps:
                    if progress.outputs:
                        self.group.send(("outputs", number, tuple(progress)))
                    yield progress

        return broadcast()

    def sync_weight_change(self, method: str, argument: object) -> None:
        self.group.send(("weights", method, argument))

    def warm_up(self) -> None:
        """Returns when every rank has compiled every program."""
        self.group.send(("warm up",))
        with self.guard():
            self.runner.warm_up()
        self.group.all_gather(None)

    def close(self) -> None:
        if Member.open_member is self:
            Member.open_member = None
            with contextlib.suppress(EngineDeadError):
                self.group.send(("close",))


class Follower(Member):
    """Replays the leader's steps on the caller's thread, which keeps collectives in order."""

    def __init__(self, group: Group, runner: ModelRunner) -> None:
        super().__init__(group, runner)
        self._digests: dict[int, str] = {}
        self._unread: dict[int, collections.deque[Progress]] = {}  # For each open call.
        self._unchecked: Any = None
        self._awaits_weight_change = False

    def sync_call(self, requests: Sequence[Request[Any]], steps: Steps) -> Steps:
        number = next(self._call_numbers)
        unread = self._unread[number] = collections.deque()
        while number not in self._digests:
            self._follow_during_call()
        if self._digests.pop(number) != _digest(requests):
            rank = self.group.peers.process_id
            self.group.fail(f"rank {rank} and rank 0 gave different prompts to call {number + 1}")
            self.group.check()

        def received() -> Steps:
            open_requests = len(requests)
            try:
                while open_requests:
                    while not unread:
                        self._follow_during_call()
                    open_requests -= sum(output.finished for output in unread[0].outputs)
                    yield unread.popleft()
            finally:
                del self._unread[number]

        return received()

    def sync_weight_change(self, method: str, argument: object) -> None:
        self._awaits_weight_change = True
        while self._awaits_weight_change:
            self._follow_during_call()

    def close(self) -> None:
        """Follows the leader until it closes."""
        try:
            while Member.open_member is self:
                self._follow()
                self._digests.clear()
        finally:
            if Member.open_member is self:
                Member.open_member = None

    def _follow_during_call(self) -> None:
        if Member.open_member is not self:
            raise EngineDeadError("rank 0 has closed its engine")
        self._follow()

    def _follow(self) -> None:
        with self.guard():
            match self.group.receive():
                case ("swap", swaps):
                    self.runner.swap(swaps)
                case ("load_adapter", slot, parts):
                    self.runner.load_adapter(slot, parts)
                case ("run", key, inputs, sparse):
                    self._run(key, inputs, sparse)
                case ("call", number, digest):
                    self._digests[number] = digest
                case ("outputs", number, progress) if number in self._unread:
                    self._unread[number].append(Progress(*progress))
                case ("weights", _, _) if self._awaits_weight_change:
                    self._awaits_weight_change = False
                case ("weights", method, argument):
                    self.on_weight_change(method, argument)
                case ("warm up",):
                    self.runner.warm_up()
                    self.group.all_gather(None)
                case ("close",):
                    Member.open_member = None
                    jax.block_until_ready(self.runner.state)

    def _run(self, key: ProgramKey, inputs: tuple[Any, ...], sparse: Any) -> None:
        runner = self.runner
        with runner.guard():
            if sparse is None:
                runner.run(key, *inputs)
                return
            config = runner.config
            batch = np.zeros(config.topology.data * config.batch_format.num_words, np.int32)
            batch[sparse[0]] = sparse[1]
            # A device reports a failure only to whoever waits for its result.
            earlier, self._unchecked = self._unchecked, runner.run(key, *inputs, batch=batch)
            jax.block_until_ready(earlier)


def _digest(requests: Sequence[Request[Any]]) -> str:
    digest = hashlib.sha256()
    for request in requests:
        digest.update(array("i", [-1, *next(iter(request.completions)).seq.tokens]))
    return digest.hexdigest()
