"""`jax-engine bench`."""
