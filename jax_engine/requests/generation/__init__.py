"""Generation requests: their checks, stop conditions and text."""
