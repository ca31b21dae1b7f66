"""Requests for embeddings, class scores and rewards: their checks and outputs. No JAX."""
