"""Waits out a hub that is busy. Its client retries a file's download, but not what precedes it."""

import time
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from huggingface_hub.errors import HfHubHTTPError

from jax_engine.console import logger

P = ParamSpec("P")
T = TypeVar("T")

_PAUSES = (1, 2, 4, 8, 16)  # Seconds.
_LONGEST_PAUSE = 60


def retrying(call: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    for pause in _PAUSES:
        try:
            return call(*args, **kwargs)
        except Exception as error:
            if (reply := _transient_reply(error)) is None:
                raise
            asked = reply.headers.get("Retry-After", "")
            seconds = min(int(asked), _LONGEST_PAUSE) if asked.isdecimal() else pause
            logger.warning(
                "jax-engine: the hub answered %d; trying again in %d s", reply.status_code, seconds
            )
        time.sleep(seconds)
    return call(*args, **kwargs)


def _transient_reply(error: BaseException | None) -> Any:
    """The hub's reply, if it is one that may change. A lost connection means being offline."""
    while error is not None and not isinstance(error, HfHubHTTPError):
        error = error.__cause__
    if error is None:
        return None
    status = error.response.status_code
    return error.response if status in (408, 429) or status >= 500 else None
