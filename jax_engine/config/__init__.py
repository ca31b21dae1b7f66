"""From options and a model's files to the resolved config."""
