"""Which pages of the KV cache each sequence holds. Nothing here imports JAX."""
