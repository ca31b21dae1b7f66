"""The command line and the server. They use only what `jax_engine` exports."""
