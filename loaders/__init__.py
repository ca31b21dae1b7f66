"""From files to named tensors to placed, sharded arrays."""
