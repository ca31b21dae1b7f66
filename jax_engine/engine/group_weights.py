"""`update_weights`, `sleep` and `wake_up` on several hosts. Each changes its own shards."""

import contextlib
import functools
import os
from typing import Any

from jax_engine.distributed import agreement
from jax_engine.distributed.replay import Member
from jax_engine.engine.core import EngineCore
from jax_engine.engine.weight_manager import IdleTask, WeightManager
from jax_engine.errors import EngineDeadError, InvalidInputError, JaxEngineError, first_line


class GroupWeightManager:
    """Has the methods of a `WeightManager`, and every rank carries each of them out."""

    def __init__(self, own: WeightManager, member: Member, engine: EngineCore) -> None:
        self._own, self._member, self.check_ready = own, member, own.check_ready
        member.on_weight_change = functools.partial(self._follow, engine)

    @property
    def is_asleep(self) -> bool:
        return self._own.is_asleep

    def update(self, source: Any, mapping: Any) -> IdleTask:
        source = os.fspath(source) if isinstance(source, os.PathLike) else source
        return functools.partial(self._change, "update_weights", (source, mapping))

    def sleep(self, level: int) -> IdleTask:
        self._own.sleep(level)  # Checks the level.
        return functools.partial(self._change, "sleep", int(level))

    def wake_up(self, engine: EngineCore) -> None:
        self._change("wake_up", None, engine)

    def _change(self, method: str, argument: Any, engine: EngineCore) -> None:
        can_be_sent = method != "update_weights" or (
            isinstance(argument[0], str) and isinstance(argument[1], str | None)
        )
        self._member.sync_weight_change(method, argument if can_be_sent else None)
        self._carry_out(method, argument, engine)

    def _follow(self, engine: EngineCore, method: str, argument: Any) -> None:
        """On a rank that makes no call of its own. Rank 0's caller hears of a refusal."""
        with contextlib.suppress(JaxEngineError):
            self._carry_out(method, argument, engine)
        self._member.group.check()

    def _carry_out(self, method: str, argument: Any, engine: EngineCore) -> None:
        """If a rank refuses at first, nothing changes. A later difference ends the group."""
        group, refusal = self._member.group, None
        agreement.agree(group, {"the call": [method, argument if method == "sleep" else None]})
        try:
            task = self._prepare(method, argument)
        except Exception as error:
            refusal = error
        causes = group.all_gather(refusal and first_line(refusal))
        if refusal is not None:
            raise refusal
        if any(causes):
            rank, cause = next(each for each in enumerate(causes) if each[1])
            raise InvalidInputError(f"on rank {rank}, {cause}")
        try:
            task(engine)
        except EngineDeadError:
            raise
        except BaseException as error:
            agreement.agree(group, {f"the outcome of {method}": first_line(error)})
            raise
        agreement.agree(group, {f"the outcome of {method}": "success"})

    def _prepare(self, method: str, argument: Any) -> IdleTask:
        if method != "update_weights":
            return self._own.sleep(argument) if method == "sleep" else self._own.wake_up
        if argument is None:
            raise InvalidInputError(
                "give update_weights a folder and a mapping's name, or call it on every host"
            )
        group, config = self._member.group, self._member.runner.config
        check = functools.partial(agreement.agree_on_new_weights, group, config)
        return self._own.update(argument[0], argument[1], check)
