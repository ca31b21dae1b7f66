"""The leader says which programs it runs, and a follower runs the same, in the same order."""

import collections
import contextlib
import hashlib
import itertools
from array import array
from collections.abc import Generator, Iterator, Sequence
from typing import Any, ClassVar

import jax
import numpy as np

from jax_engine.device.programs import Program
from jax_engine.device.runner import DeviceRunner
from jax_engine.errors import EngineDeadError, first_line
from jax_engine.hosts.group import Group
from jax_engine.pallas_kernels.settings import own_settings
from jax_engine.scheduling.call import Progress
from jax_engine.scheduling.jobs import Job

Steps = Generator[Progress, None, None]


class Member:
    """One engine's part in the group."""

    open_member: ClassVar["Member | None"] = None

    def __init__(self, group: Group, runner: DeviceRunner) -> None:
        self.group, self._runner = group, runner
        self._call_numbers = itertools.count()
        Member.open_member = self

    def share_call(self, jobs: Sequence[Job[Any]], steps: Steps) -> Steps:
        """A script runs on every host, and each of its calls gives the leader's results."""
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """After a step that broke off, the hosts are out of step for good."""
        try:
            with own_settings():
                yield
        except EngineDeadError:
            raise
        except BaseException as error:
            cause = f"a step failed on rank {self.group.peers.process_id}: {first_line(error)}"
            raise self.group.explain(cause) from error


class Leader(Member):
    def __init__(self, group: Group, runner: DeviceRunner) -> None:
        super().__init__(group, runner)
        runner.before_run = self._relay

    def share_call(self, jobs: Sequence[Job[Any]], steps: Steps) -> Steps:
        number = next(self._call_numbers)
        self.group.send(("call", number, _digest(jobs)))

        def told() -> Steps:
            with contextlib.closing(steps):
                for progress in steps:
                    if progress.outputs:
                        self.group.send(("outputs", number, tuple(progress)))
                    yield progress

        return told()

    def warm_up(self) -> None:
        """Returns when every rank has compiled every program."""
        self.group.send(("warm up",))
        with self.guard():
            self._runner.warm_up()
        self.group.share(None)

    def close(self) -> None:
        if Member.open_member is self:
            Member.open_member = None
            with contextlib.suppress(EngineDeadError):
                self.group.send(("close",))

    def _relay(self, program: Program, inputs: tuple[Any, ...]) -> None:
        if program.kind == "trunk":  # Most of a batch is padding.
            places = np.flatnonzero(inputs[0] != 0).astype(np.int32)  # Booleans scan faster.
            inputs = places, inputs[0][places]
        self.group.send(("run", program, inputs))


class Follower(Member):
    """It works on its caller's thread, so the caller's own collectives keep their order too."""

    def __init__(self, group: Group, runner: DeviceRunner) -> None:
        super().__init__(group, runner)
        self._digests: dict[int, str] = {}
        self._unread: dict[int, collections.deque[Progress]] = {}  # For each open call.
        self._unchecked: Any = None

    def share_call(self, jobs: Sequence[Job[Any]], steps: Steps) -> Steps:
        number = next(self._call_numbers)
        unread = self._unread[number] = collections.deque()
        while number not in self._digests:
            self._obey_during_call()
        if self._digests.pop(number) != _digest(jobs):
            rank = self.group.peers.process_id
            self.group.fail(f"rank {rank} and rank 0 gave different prompts to call {number + 1}")
            self.group.check()

        def heard() -> Steps:
            open_jobs = len(jobs)
            try:
                while open_jobs:
                    while not unread:
                        self._obey_during_call()
                    open_jobs -= sum(output.finished for output in unread[0].outputs)
                    yield unread.popleft()
            finally:
                del self._unread[number]

        return heard()

    def close(self) -> None:
        """Follows the leader until it closes."""
        try:
            while Member.open_member is self:
                self._obey()
                self._digests.clear()
        finally:
            if Member.open_member is self:
                Member.open_member = None

    def _obey_during_call(self) -> None:
        if Member.open_member is not self:
            raise EngineDeadError("rank 0 has closed its engine")
        self._obey()

    def _obey(self) -> None:
        with self.guard():
            match self.group.receive():
                case ("run", program, inputs):
                    self._run(program, inputs)
                case ("call", number, digest):
                    self._digests[number] = digest
                case ("outputs", number, progress) if number in self._unread:
                    self._unread[number].append(Progress(*progress))
                case ("warm up",):
                    self._runner.warm_up()
                    self.group.share(None)
                case ("close",):
                    Member.open_member = None
                    jax.block_until_ready(self._runner.state)

    def _run(self, program: Program, inputs: tuple[Any, ...]) -> None:
        runner = self._runner
        with runner.stages.step():
            if program.kind != "trunk":
                runner.run(program, *inputs)
                return
            words = np.zeros(runner.programs.functions.format.num_words, np.int32)
            words[inputs[0]] = inputs[1]
            # A device reports a failure only to whoever waits for its result.
            earlier, self._unchecked = self._unchecked, runner.run(program, words)
            jax.block_until_ready(earlier)


def _digest(jobs: Sequence[Job[Any]]) -> str:
    digest = hashlib.sha256()
    for job in jobs:
        digest.update(array("i", [-1, *job.completions[0].request.tokens]))
    return digest.hexdigest()
