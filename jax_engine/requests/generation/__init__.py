"""A user's request, from its checks to its outputs. Nothing here imports JAX."""
