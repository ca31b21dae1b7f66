"""How a command fails: with one line, and a status that tells bad input from the rest."""

import contextlib
import sys
from collections.abc import Iterator

from jax_engine import InvalidInputError, JaxEngineError


def report(error: JaxEngineError) -> int:
    print(f"jax-engine: error: {error}", file=sys.stderr)
    return 2 if isinstance(error, InvalidInputError) else 1


@contextlib.contextmanager
def needing_serve_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise JaxEngineError(
            f"{error.name} is not installed: add jax-engine's `serve` extra"
        ) from None
