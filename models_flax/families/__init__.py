"""Each family: how its config.json is read, and the forward pass of its layers."""
