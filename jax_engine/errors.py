"""The errors that the engine raises. Each message is one line that names the cause."""

import errno
import os
import re

_ALLOCATION_FAILURE = re.compile(r"^RESOURCE_EXHAUSTED|Out of memory|Cannot allocate memory")


class JaxEngineError(Exception):
    """The base class of the engine's errors."""


class InvalidInputError(JaxEngineError, ValueError):
    """An option, a prompt or a sampling parameter is wrong. The engine is unharmed."""


class ModelError(InvalidInputError):
    """The model cannot be found or read, or is of a kind that is not supported."""


class PromptTooLongError(InvalidInputError):
    """A prompt does not fit in `max_model_len`."""


class EngineDeadError(JaxEngineError):
    """The engine can serve no more: a step failed or hung, a host was lost, or it was closed."""


class OutOfMemoryError(JaxEngineError, MemoryError):
    """What was asked for does not fit in the device's memory."""


def is_out_of_memory(error: BaseException) -> bool:
    """Whether XLA, NumPy, torch or the system failed to allocate. XLA has no type for it."""
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError | ValueError)
        and not isinstance(error, JaxEngineError)
        and _ALLOCATION_FAILURE.search(str(error)) is not None
    )


def is_disk_full(error: BaseException) -> bool:
    """Libraries in Rust and C++ pass on only the system's message."""
    texts = [os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT)]
    cause = error.__cause__ or error.__context__
    return any(text in str(error) for text in texts) or (cause is not None and is_disk_full(cause))


def first_line(error: BaseException) -> str:
    """The gist of another library's error, for quoting in one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
