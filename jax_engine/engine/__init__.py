"""The step loop, its two drivers, and how an engine is built."""
