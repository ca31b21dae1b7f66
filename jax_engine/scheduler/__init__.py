"""Which tokens run next, and in which pages. Nothing here imports JAX."""
