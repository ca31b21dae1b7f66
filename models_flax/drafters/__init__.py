"""The models that draft for speculative decoding."""
