"""`plan`, `doctor` and `convert`."""
