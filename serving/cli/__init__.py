"""The `jax-engine` command."""
