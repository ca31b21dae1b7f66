"""Paths that clients name, which must stay within a folder that the operator has named."""

from pathlib import Path

from jax_engine.serving.core.failures import invalid


def folder_within(root: str, given: str, flag: str) -> Path:
    """`given` is relative to `root`, or absolute. No link or `..` may lead out of it."""
    try:
        top = Path(root).expanduser().resolve()
        if (path := (top / given).resolve()).is_relative_to(top) and path.is_dir():
            return path
    except (OSError, RuntimeError, ValueError):  # Too long, a loop of links, or a null byte.
        pass
    raise invalid(f"{given[:200]!r} is no folder within {flag}")
