"""The modules that families share."""
