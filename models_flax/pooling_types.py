"""The ways to pool a whole sequence. The options need them too, so this imports no JAX."""

POOLING_TYPES = ("LAST", "CLS", "MEAN", "MAX", "MEAN_SQRT_LEN", "WEIGHTED_MEAN")
