"""The errors that the engine raises. Each message is one line that names the cause."""


class JaxEngineError(Exception):
    """The base of them all."""


class InvalidInputError(JaxEngineError, ValueError):
    """An option, a prompt or a sampling parameter is wrong. The engine is unharmed."""


class ModelError(InvalidInputError):
    """The model cannot be found or read, or is of a kind that is not supported."""


class OutOfMemoryError(JaxEngineError, MemoryError):
    """What was asked for does not fit in the device's memory."""


def first_line(error: BaseException) -> str:
    """The gist of another library's error, for quoting in one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
