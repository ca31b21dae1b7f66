"""The messages of `jax_engine.v1`. scripts/make_proto generates them from inference.proto."""
