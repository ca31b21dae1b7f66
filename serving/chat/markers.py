"""Finds a marker in text that comes in pieces."""


def partial_marker(text: str, marker: str) -> int:
    """Where the end of `text` starts to spell `marker`, or the length of `text`."""
    starts = range(max(0, len(text) - len(marker) + 1), len(text))
    return next((start for start in starts if marker.startswith(text[start:])), len(text))
