"""Model specs, and the Flax NNX decoder that they drive."""
