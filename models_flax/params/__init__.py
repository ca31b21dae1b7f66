"""Parameters: their specs, their shards, and the modules that hold them."""
