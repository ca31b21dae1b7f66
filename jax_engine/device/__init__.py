"""The side of the engine that faces JAX: one runner and one step for every back end."""
