"""The functions that are compiled for the device, and the batch that they read."""
