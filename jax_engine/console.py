"""What the engine shows to the user: notices and progress bars."""

import functools
import logging
import sys
from typing import Any

from tqdm.auto import tqdm

logger = logging.getLogger("jax_engine")


@functools.cache
def notice(message: str) -> None:
    """Warns once in a process."""
    logger.warning("jax-engine: %s", message)


def someone_is_watching() -> bool:
    ipython = sys.modules.get("IPython")
    in_notebook = ipython is not None and hasattr(ipython.get_ipython(), "kernel")
    return in_notebook or (sys.stderr is not None and sys.stderr.isatty())


def progress_bar(description: str, total: int, *, show: bool, **style: Any) -> "tqdm[Any]":
    return tqdm(desc=description, total=total, disable=not show, dynamic_ncols=True, **style)
