"""The command line. It uses only what `jax_engine` exports."""
