"""`jax-engine generate --input`: from a file of prompts to a file of results."""
